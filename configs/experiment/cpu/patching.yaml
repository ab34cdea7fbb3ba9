# @package _global_
# Patching schemes (Table 6).
defaults:
  - cpu/base

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      patcher: strided,space,subword,entropy
