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
  max_steps: 500
  batch_bytes: 4096
  log_every: 20
  valid_every: 250
  # Held-out text goes through the teacher each time.
  valid_bytes: 8192
  final_valid_bytes: 32_768
  checkpoint_every: 250
  keep_checkpoints: 1
