# @package _global_
# Three times as long: for text, such as that with no spaces, on which the latent model is slow to pay.
defaults:
  - cpu/boundaries

trainer:
  max_flops: 1e13
arms:
  no_latent_same_bytes: model=local_short_sighted trainer.max_flops=null trainer.max_steps=3940
