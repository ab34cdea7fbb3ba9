# @package _global_
# What make quickstart trains: both stages, with tables small enough for any laptop.
defaults:
  - override /model: blt_lean
  - override /optimizer: muon_tables

model:
  context: 2048
  ngrams: {rows: 50_021}
trainer:
  max_steps: 700
  valid_every: 350
  checkpoint_every: 350
