defaults:
  - adamw

lr: 4e-4
embedding_lr_scale: 1
embedding_weight_decay: 0.1
warmup_steps: 2000
