# @package _global_
# The paper's architecture, with entropy patches, for 5e13 FLOPs in all on 36 MB of novels. See docs/results.md.
defaults:
  - override /optimizer: muon

model:
  latent: {layers: 3}
  ngrams: {rows: 200_003} # look-ups cost no FLOPs
patcher:
  patch_size: 5.5
optimizer:
  sparse_hash_updates: true
  warmup_steps: 40
# A larger entropy model would take its share of every byte's FLOPs.
entropy:
  model: {layers: 1, width: 32, window: 32}
  max_flops: 2e11
trainer:
  max_flops: 4.97e13 # the steps follow from a sample's patch size, so a run can spend a little more
  batch_bytes: 8192
  valid_every: 500
  checkpoint_every: 1000
  keep_checkpoints: 1
