# @package _global_
# With init_from=, trains all of a converted model. For LoRA, add optimizer.lora_rank=16 optimizer.lr_scale.latent=1.
defaults:
  - override /optimizer: adamw

model:
  context: 4096
data:
  transforms: [noise]
optimizer:
  lr: 1e-3
  embedding_lr_scale: 1
  weight_decay: 0.0
  warmup_steps: 200
  lr_scale: {hash_tables: 10, latent: 0.02}
  lora_parts: [latent]
trainer:
  max_steps: 10_000
  batch_bytes: 131_072
  log_every: 50
  valid_every: 1000
  checkpoint_every: 1000
