# @package _global_
# What the studies share on one GPU. They need a few hundred megabytes of text. Their sizes and rates are not tuned.
defaults:
  - override /optimizer: muon

model:
  context: 2048
entropy:
  model: {layers: 2, width: 128, context: 2048}
  max_flops: 5e13
  batch_bytes: 65_536
optimizer:
  muon_lr: 0.01
trainer:
  max_flops: 1e16
  batch_bytes: 65_536
  log_every: 50
  valid_every: 100_000
  final_valid_bytes: 1_000_000
  checkpoint_every: 100_000
  keep_checkpoints: 1
