# For small models and short runs.
defaults:
  - /optimizer_defaults@_here_

lr: 3e-3
embedding_lr_scale: 20
warmup_steps: 50
