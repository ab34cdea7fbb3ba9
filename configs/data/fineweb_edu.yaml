# Educational web pages (ODC-By).
defaults:
  - default

hub: HuggingFaceFW/fineweb-edu
hub_config: sample-100BT
column: text
max_bytes: 10_000_000_000
valid_fraction: 0.001
