# For classifiers and taggers, pretrained or not.
defaults:
  - /optimizer_defaults@_here_

lr: auto
betas: [0.9, 0.99]
weight_decay: 0.01
schedule: wsd
warmup_steps: 20
decay_fraction: 0.9
sparse_hash_updates: true
