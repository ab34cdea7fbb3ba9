# For short runs.
defaults:
  - /optimizer_defaults@_here_

lr: auto # 3e-3 up to a width of 512, and less for a wider model
embedding_lr_scale: 20
warmup_steps: 50
