# @package _global_
# Patch sizes at equal inference FLOPs (Figure 1): larger patches pay for more latent layers.
defaults:
  - paper/base

model:
  latent:
    layers: ${times:${patcher.patch_size},5.56}
control: experiment=paper/base model=local_1b trainer.max_flops=1e20,3e20,1e21
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      patcher.patch_size: 4.5,6,8
      trainer.max_flops: 1e20,3e20,1e21
