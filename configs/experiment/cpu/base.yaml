# @package _global_
# What the studies share at the size of a laptop: a minute or two a run.
defaults:
  - override /optimizer: muon

model:
  context: 512
entropy:
  model: {layers: 1, width: 32}
  max_flops: 1e11
  batch_bytes: 2048
trainer:
  max_flops: 3e12
  batch_bytes: 2048
  precision: fp32
  valid_every: 100_000
  final_valid_bytes: 131_072
  checkpoint_every: 100_000
