# @package _global_
defaults:
  - override /model: stage_one
  - override /optimizer: stage_one

stage: entropy_lm
trainer:
  max_steps: ${entropy.max_steps}
  max_flops: ${entropy.max_flops}
  max_passes: ${entropy.max_passes}
  batch_bytes: ${entropy.batch_bytes}
