# @package _global_
# Architectures at equal training FLOPs (Figure 6). BLT's include stage 1 and the entropy pass.
defaults:
  - cpu/base

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: blt_tiny,spacebyte_tiny,megabyte_tiny,token_tiny,byte_tiny
      trainer.max_flops: 1.5e12,3e12
