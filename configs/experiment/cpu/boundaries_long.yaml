# @package _global_
# Three times as long: for text, such as that with no spaces, on which the latent model is slow to pay.
defaults:
  - cpu/boundaries

trainer:
  max_flops: 1e13
arms:
  no_latent_same_bytes: model=local_short_sighted trainer.max_flops=null trainer.max_steps=3940
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      arm: blt_strided,blt_space,blt_entropy,hnet_space,hnet_learned,no_latent_same_bytes,no_latent
      seed: 0,1,2
