# @package _global_
# Hash n-grams (Table 8).
defaults:
  - cpu/base

control: experiment=cpu/base model=local_tiny model.ngrams.sizes=[],[3,4,5],[3,4,5,6,7,8]
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.ngrams.sizes: "[],[3,4,5],[3,4,5,6,7,8]"
