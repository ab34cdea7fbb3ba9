defaults:
  - paper

clip: 10.0
warmup_steps: 500
final_lr_fraction: 0.1
