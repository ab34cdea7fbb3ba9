# @package _global_
# The best rate at three widths, with and without optimizer.base_width. With no look-ups, the matrices do the learning.
defaults:
  - cpu/base
  - override /model: blt_scaled
  - override /patcher: space

study: {width: 64}
model:
  encoder: {width: "${study.width}"}
  ngrams: {sizes: [], recall: []}
optimizer:
  muon_lr: ${product:2,${.lr}}
  lr: 1e-2
  base_width: 64
  embedding_lr_scale: 4
trainer:
  max_flops: null
  max_steps: 300
  final_valid_bytes: 65_536
  keep_best: false
arms:
  adamw: optimizer=adamw optimizer.base_width=null
  adamw_scaled: optimizer=adamw
  muon: optimizer.base_width=null
  muon_scaled: optimizer=muon
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      arm: adamw,adamw_scaled,muon,muon_scaled
      study.width: 32,64,128
      optimizer.lr: 2.5e-3,5e-3,1e-2,2e-2,4e-2,8e-2
