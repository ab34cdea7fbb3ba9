# @package _global_
defaults:
  - paper_1b
  - override /model: blt_8b

trainer:
  activation_checkpointing: true
