# @package _global_
# The entropy model's size and context (Figure 8). As in the paper, its cost is not charged.
defaults:
  - cpu/base

entropy:
  max_steps: 300
  max_flops: null
trainer:
  budget_includes_entropy: false
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      entropy.model.width: 16,64
      entropy.model.window: 2,64
