# @package _global_
# For about a megabyte of text, which a model must read many times without learning it by heart.
defaults:
  - override /patcher: space
  - override /optimizer: muon
  - override /objective: tempered

model:
  context: 256
  encoder: {width: 96, heads: 3, window: 8, dropout: 0.1, qk_norm: true, zero_start: true}
  latent: {layers: 1, width: 96, heads: 3}
  decoder: {window: 256}
  cross_attention: {encoder: none, decoder: none}
  ngrams: {sizes: [2, 3, 4], rows: 30011, dropout: 0.6, zero_start: true}
optimizer:
  muon_lr: 0.01
  embedding_lr_scale: 4.0
  weight_decay: 0.1
  embedding_weight_decay: 0.3
  final_lr_fraction: 0.2
  average_steps: 200
trainer:
  max_passes: 9 # epochs
  checkpoint_every: 500
