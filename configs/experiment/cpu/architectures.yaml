# @package _global_
# The presets as they are, at equal training FLOPs (Figure 6). cpu/tuned compares them after tuning.
defaults:
  - cpu/base

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: blt_micro,spacebyte_micro,megabyte_micro,token_micro,byte_micro,hnet_micro,local_micro
      trainer.max_flops: 7.5e11,1.5e12
