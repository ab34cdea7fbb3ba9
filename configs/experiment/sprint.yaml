# @package _global_
# The speedrun's recipe, sized for a few minutes on two cores.
defaults:
  - speedrun
  - override /model: blt_lean

trainer:
  max_flops: 9e12
