# @package _global_
# The architectures of cpu/tuned, on one GPU.
defaults:
  - gpu/base

arms:
  blt: model=blt_small
  blt_no_latent: model=local_tiny model.layers=4 model.width=256 model.heads=4 model.window=512 model.ngrams.rows=50002
  hnet: model=hnet_small
  hnet_no_latent: model=byte_tiny model.layers=4 model.width=256 model.heads=4 model.mixer=mamba2 model.state_size=64
  token: model=token_tiny model.layers=8 model.width=512 model.heads=8 model.vocab_size=8192
  token_ngrams: model=token_ngrams_tiny model.layers=8 model.width=512 model.heads=8 model.ngrams.rows=75011
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      trainer.max_flops: 1e15,3e15,1e16
      arm: blt,blt_no_latent,hnet,hnet_no_latent,token,token_ngrams
