# @package _global_
# Patching schemes (Table 6).
defaults:
  - cpu/base

control: experiment=cpu/base model=local_tiny
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      patcher: strided,space,subword,entropy
