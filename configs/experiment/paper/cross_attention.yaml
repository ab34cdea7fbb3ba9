# @package _global_
# Cross-attention (Table 7).
defaults:
  - paper/base

control: experiment=paper/base model=local_1b
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.cross_attention.encoder: none,last
      model.cross_attention.decoder: none,first,all
