# @package _global_
# Cross-attention (Table 7).
defaults:
  - cpu/base

control: experiment=cpu/base model=local_tiny
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.cross_attention.encoder: none,last
      model.cross_attention.decoder: none,all
