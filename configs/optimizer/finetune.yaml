# For init_from: rates that do not undo what the model has learnt.
defaults:
  - /optimizer_defaults@_here_

lr: 1e-4
weight_decay: 0.0
warmup_steps: 50
