# @package _global_
# Patching schemes (Table 6).
defaults:
  - paper/base

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      patcher: strided,space,subword,entropy,monotonic
