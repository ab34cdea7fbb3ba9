# @package _global_
# cpu/boundaries, on one GPU.
defaults:
  - gpu/base

model:
  encoder: {width: 256, heads: 4}
  latent: {layers: 8, width: 512, heads: 8}
arms:
  blt_strided: model=blt_short_sighted patcher=strided patcher.patch_size=5
  blt_space: model=blt_short_sighted patcher=space patcher.patch_size=5
  blt_entropy: model=blt_short_sighted patcher.patch_size=5
  hnet_space: model=hnet_short_sighted patcher=space patcher.patch_size=5
  hnet_learned: model=hnet_short_sighted patcher.patch_size=5 model.ratio_weight=0.2
  no_latent: model=local_short_sighted ~model.encoder ~model.latent model.width=256 model.heads=4
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      arm: blt_strided,blt_space,blt_entropy,hnet_space,hnet_learned,no_latent
