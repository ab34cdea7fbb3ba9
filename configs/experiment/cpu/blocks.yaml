# @package _global_
# The options of a block, one at a time.
defaults:
  - cpu/base
  - override /model: blt_micro
  - override /patcher: space

optimizer:
  sparse_hash_updates: true
trainer:
  max_flops: 8e11
arms:
  plain: ""
  qk_norm_zero_start: model.encoder.qk_norm=true model.encoder.zero_start=true
  relu2: model.encoder.activation=relu2
  convolution: model.encoder.mixer=convolution model.decoder.mixer=[convolution,attention]
  mamba2: model.encoder.mixer=mamba2 model.encoder.state_size=16
  no_latent: model=local_micro
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      arm: plain,qk_norm_zero_start,relu2,convolution,mamba2,no_latent
      seed: 0,1
