# @package _global_
# How four local layers are shared between encoder and decoder (Table 9).
defaults:
  - cpu/base

model:
  decoder:
    layers: ${minus:4,${model.encoder.layers}}
control: experiment=cpu/base model=local_tiny model.layers=4
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.encoder.layers: 1,3
