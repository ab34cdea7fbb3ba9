defaults:
  - byte_tiny

width: 32
