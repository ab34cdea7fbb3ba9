# @package _global_
# The paper's recipe, for the 100B bytes of its ablations. Choose the data with data= or data.path=.
defaults:
  - override /model: blt_1b
  - override /optimizer: paper
  - override /entropy/model: entropy_100m
  - override /entropy/optimizer: paper_entropy

entropy:
  max_steps: 100_000
  batch_bytes: 524_288
trainer:
  strategy: fsdp
  devices: auto
  max_steps: 6000
  batch_bytes: 16_777_216
  micro_batch_bytes: 32768
  valid_bytes: 1_000_000
