# @package _global_
# Patching schemes (Table 6).
defaults:
  - paper/base

control: experiment=paper/base model=local_1b
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      patcher: strided,space,subword,entropy,monotonic
