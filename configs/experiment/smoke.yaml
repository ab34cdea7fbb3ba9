# @package _global_
# The smallest real run: a few seconds a stage.
defaults:
  - override /model: blt_smoke
  - override /entropy/model: entropy_smoke

smoke: true
calibration_tolerance: 4.0 # so brief a stage 1 may leave few distinct entropies
entropy:
  max_steps: 30
  batch_bytes: 1024
trainer:
  max_steps: 20
  batch_bytes: 1024
  log_every: 5
  valid_every: 10
  valid_bytes: 2048
  final_valid_bytes: 16384
  checkpoint_every: 10
