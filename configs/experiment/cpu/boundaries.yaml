# @package _global_
# Ways to cut, at one patch size, in models whose local layers see so little that the latent one has work to do.
defaults:
  - /experiment/cpu/base

trainer:
  max_flops: 3.2e12
arms:
  blt_strided: model=blt_short_sighted patcher=strided patcher.patch_size=5
  blt_space: model=blt_short_sighted patcher=space patcher.patch_size=5
  blt_entropy: model=blt_short_sighted patcher.patch_size=5
  hnet_space: model=hnet_short_sighted patcher=space patcher.patch_size=5
  hnet_learned: model=hnet_short_sighted patcher.patch_size=5 model.ratio_weight=0.2
  # The local layers alone: on as many bytes as any other arm reads, and for as many FLOPs.
  no_latent_same_bytes: model=local_short_sighted trainer.max_flops=null trainer.max_steps=1260
  no_latent: model=local_short_sighted
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      arm: blt_strided,blt_space,blt_entropy,hnet_space,hnet_learned,no_latent_same_bytes,no_latent
      seed: 0,1,2
