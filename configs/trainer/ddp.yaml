defaults:
  - default

devices: auto
