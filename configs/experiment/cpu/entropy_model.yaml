# @package _global_
# A larger entropy model than cpu/base's, with two contexts (Figure 8). As in the paper, it is not charged.
defaults:
  - cpu/base

entropy:
  model: {layers: 2, width: 64}
  max_steps: 300
  max_flops: null
trainer:
  max_flops: 2.82e12 # what BLT itself gets in cpu/base
  budget_includes_entropy: false
control: experiment=cpu/base model=local_tiny trainer.max_flops=2.82e12
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      entropy.model.window: 2,64
