# @package _global_
# Two sizes of each architecture at one budget. cpu/architectures takes the better of each.
defaults:
  - cpu/base

trainer:
  max_flops: 1.5e12
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: >-
        blt_tiny,spacebyte_tiny,megabyte_tiny,token_tiny,byte_tiny,hnet_tiny,local_tiny,
        blt_micro,spacebyte_micro,megabyte_micro,token_micro,byte_micro,hnet_micro,local_micro
