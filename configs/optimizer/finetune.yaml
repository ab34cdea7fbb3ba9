# For init_from: rates that do not undo what the model has learnt.
defaults:
  - adamw

lr: 1e-4
embedding_lr_scale: 1
weight_decay: 0.0
