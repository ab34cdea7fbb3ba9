# @package _global_
# Architectures at equal training FLOPs (Figure 6).
defaults:
  - paper/base

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: blt_1b,spacebyte_1b,megabyte_1b,token_1b,byte_1b,hnet_760m,local_1b
      trainer.max_flops: 1e20,3e20,1e21
