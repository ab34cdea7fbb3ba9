# The public data set of the paper's scaling runs (CC BY 4.0).
defaults:
  - default

hub: mlfoundations/dclm-baseline-1.0-parquet
column: text
max_bytes: 10_000_000_000
valid_fraction: 0.001
