defaults:
  - h100

memory_gb: 141
