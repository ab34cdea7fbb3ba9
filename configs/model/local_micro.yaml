defaults:
  - local_tiny

width: 32
