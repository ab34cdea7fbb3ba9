# @package _global_
# With init_from=, trains the layers that blt convert has added, on a laptop. The teacher runs once over each row.
defaults:
  - override /optimizer: muon_tables

store_frozen: true
model:
  context: 2048
data:
  transforms: [noise]
optimizer:
  freeze: [latent, projection]
  lr: 1e-3
  muon_lr: 0.01
  embedding_lr_scale: 8
  lr_scale: {hash_tables: 2}
trainer:
  max_steps: 2000
  batch_bytes: 4096
  log_every: 20
  valid_every: 500
  final_valid_bytes: 131_072
  checkpoint_every: 500
  keep_checkpoints: 1
