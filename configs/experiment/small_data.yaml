# @package _global_
# For about a megabyte of text, which a model must read many times without learning it by heart.
defaults:
  - override /patcher: space
  - override /optimizer: muon

model:
  context: 256
  encoder: {window: 32, dropout: 0.1, qk_norm: true, zero_start: true}
  latent: {layers: 1}
  decoder: {layers: 3, window: null}
  ngrams: {sizes: [2, 3, 4], dropout: 0.5, zero_start: true}
optimizer:
  weight_decay: 0.05
  average_steps: 100
trainer:
  max_passes: 5
  valid_every: 200
  valid_bytes: 65536
