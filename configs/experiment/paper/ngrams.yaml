# @package _global_
# Hash n-grams (Table 8).
defaults:
  - paper/base

control: experiment=paper/base model=local_1b model.ngrams.sizes=[],[3,4,5,6,7,8] model.ngrams.rows=400000
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.ngrams.sizes: "[],[6,7,8],[3,4,5],[3,4,5,6,7,8]"
      model.ngrams.rows: 100000,400000
