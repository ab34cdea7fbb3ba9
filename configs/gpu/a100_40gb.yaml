defaults:
  - a100

memory_gb: 40
