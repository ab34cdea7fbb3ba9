# @package _global_
# The entropy model's size and context (Figure 8).
defaults:
  - paper/base

entropy:
  model:
    heads: 8
control: experiment=paper/base model=local_1b
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      entropy.model.width: 128,256,512,768
      entropy.model.window: 64,512
