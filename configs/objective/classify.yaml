# @package _global_
# A label for each text.
defaults:
  - override /optimizer: labels

objective:
  _target_: blt.objective.HeadLoss
  next_byte_weight: 0.0
data:
  label_column: label
trainer:
  max_passes: 6
