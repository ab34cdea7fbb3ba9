# @package _global_
# cpu/scaling on one GPU, with deeper models. It reads up to 3 GB of text. Its sizes and rates are not tuned.
defaults:
  - /experiment/cpu/scaling

study:
  point: [1e15, 128]
  heads: ${times:0.03125,${.width}}
entropy:
  model: {layers: 2, width: 64, window: 64, context: 2048}
  batch_bytes: 65_536
optimizer:
  muon_lr: 0.01
trainer:
  batch_bytes: 65_536
  precision: auto
  log_every: 50
  checkpoint_every: 1_000_000
arms:
  blt_entropy: >-
    model.encoder.width=${study.width} model.latent.layers=4 model.latent.heads=${study.heads} patcher.patch_size=6.5
  blt_space: model.encoder.width=${study.width} model.latent.layers=4 model.latent.heads=${study.heads} patcher=space
  bpe: >-
    model=token_scaled model.width='${times:1.5,${study.width}}' model.layers=4 model.heads=${study.heads}
    model.vocab_size=4096
  no_latent: model=local_scaled model.width=${study.width} model.layers=4 model.heads=${study.heads} model.window=512
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      study.point: "[1e15,96],[1e15,128],[1e15,192],[1e16,192],[1e16,256],[1e16,384],[1e17,384],[1e17,512],[1e17,768]"
      arm: blt_entropy,blt_space,bpe,no_latent
