name: adamw
lr: 3e-3
embedding_lr_scale: 20
betas: [0.9, 0.95]
eps: 1e-8
weight_decay: 0.1
embedding_weight_decay: 0.0
clip: 1.0

schedule: cosine # or wsd: warm up, stay, then decay linearly over decay_fraction of the run
warmup_steps: 50 # at most half of the run
decay_fraction: 0.2
final_lr_fraction: 0.0

sparse_hash_updates: false # update only the hash rows that a batch touches; one device only
freeze: [] # any of hash_tables, encoder, latent, decoder
lr_scale:
  hash_tables: null
  encoder: null
  latent: null # 0.1 with latent_from
  decoder: null
