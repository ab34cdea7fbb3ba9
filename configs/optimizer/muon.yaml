# Muon for the matrices; AdamW for embeddings, norms and the head.
defaults:
  - adamw

name: muon
weight_decay: 0.01
schedule: wsd
warmup_steps: 20
decay_fraction: 0.7
