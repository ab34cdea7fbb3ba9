# @package _global_
# Four families at equal training FLOPs, each in several sizes at each budget. See docs/results.md.
defaults:
  - override /model: blt_scaled
  - override /optimizer: muon_tables

study:
  point: [2e12, 32] # the budget, and the width of BLT's local layers
  width: ${.point[1]}
optimizer:
  base_width: 64
entropy:
  model: {layers: 1, width: 32, window: 32}
  max_flops: ${times:0.02,${trainer.max_flops}}
  batch_bytes: 2048
trainer:
  max_flops: ${study.point[0]}
  batch_bytes: 4096
  precision: fp32
  valid_every: 1_000_000
  final_valid_bytes: 1_000_000
  checkpoint_every: 5000
  keep_checkpoints: 1
  keep_best: false
arms:
  blt_entropy: model.encoder.width=${study.width} patcher.patch_size=6.5
  blt_space: model.encoder.width=${study.width} patcher=space
  bpe: model=token_scaled model.width='${times:1.5,${study.width}}' model.layers=1 model.vocab_size=512
  no_latent: model=local_scaled model.width=${study.width}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      study.point: "[2e12,24],[2e12,32],[2e12,48],[8e12,24],[8e12,32],[8e12,48],[8e12,64],[3e13,32],[3e13,48],[3e13,64]"
      arm: blt_entropy,blt_space,bpe,no_latent
