defaults:
  - default

strategy: fsdp
devices: auto
