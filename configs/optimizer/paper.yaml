defaults:
  - /optimizer_defaults@_here_

lr: 4e-4
embedding_weight_decay: 0.1
warmup_steps: 2000
