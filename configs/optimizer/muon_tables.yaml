# For a model that is mostly hash tables. An entry is seldom touched, so it takes large steps with little momentum.
defaults:
  - muon

betas: [0.5, 0.99]
embedding_lr_scale: 8
lr_scale: {hash_tables: 5}
sparse_hash_updates: true
warmup_steps: 40
