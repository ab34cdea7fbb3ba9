# @package _global_
# Our best patched model for 5e13 FLOPs, tuned on 36 MB of novels, which it reads once. See docs/results.md.
defaults:
  - override /model: blt_lean_wide
  - override /patcher: space
  - override /optimizer: muon_tables

trainer:
  max_flops: 4.97e13 # the steps follow from a sample's patch size, so a run can spend a little more
  batch_bytes: 8192
  valid_every: 500
  checkpoint_every: 1000
  keep_checkpoints: 1
