# @package _global_
# How ten local layers are shared between encoder and decoder (Table 9).
defaults:
  - paper/base

model:
  decoder:
    layers: ${minus:10,${model.encoder.layers}}
control: experiment=paper/base model=local_1b model.ngrams.sizes=[],[3,4,5,6,7,8]
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.encoder.layers: 1,3,5
      model.ngrams.sizes: "[],[3,4,5,6,7,8]"
