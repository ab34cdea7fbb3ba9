# @package _global_
# What the studies share at the paper's size: the 1B model and the cost of its 100B bytes.
defaults:
  - /experiment/paper_1b

trainer:
  max_flops: 2.8e20
  budget_includes_entropy: false
