# @package _global_
# Patch sizes at equal inference FLOPs (Figure 1): larger patches pay for more latent layers.
defaults:
  - cpu/base

model:
  latent:
    width: 96
    layers: ${times:${patcher.patch_size},0.667}
control: experiment=cpu/base model=local_tiny
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      patcher.patch_size: 4.5,6,8
