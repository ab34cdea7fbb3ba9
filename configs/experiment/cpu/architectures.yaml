# @package _global_
# Architectures at equal training FLOPs (Figure 6). BLT's include stage 1 and the entropy pass.
defaults:
  - cpu/base

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: blt_micro,spacebyte_micro,megabyte_micro,token_micro,byte_micro
      trainer.max_flops: 7.5e11,1.5e12
