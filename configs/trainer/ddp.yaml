defaults:
  - default

strategy: ddp
devices: auto
