# @package _global_
defaults:
  - paper_1b
  - override /model: blt_4b

trainer:
  activation_checkpointing: true
