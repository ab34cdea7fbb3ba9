# @package _global_
# Architectures at equal FLOPs, with the settings that benchmarks/tuning.py finds. BLT's FLOPs include stage 1 and its pass.
defaults:
  - cpu/base

arms:
  blt: >-
    model=blt_tiny model.encoder.width=16 model.latent.width=32 model.latent.layers=1 patcher.patch_size=6
    optimizer.sparse_hash_updates=true entropy.max_flops='${times:0.05,${trainer.max_flops}}'
  blt_no_latent: model=local_tiny model.width=16 optimizer.sparse_hash_updates=true
  hnet: model=hnet_micro model.latent.layers=1 patcher.patch_size=12 optimizer.muon_lr=0.01 optimizer.lr=1.5e-3
  hnet_no_latent: model=hnet_local_tiny model.width=32
  token: model=token_tiny model.width=32 model.layers=1 model.vocab_size=4096 optimizer.muon_lr=0.08 optimizer.lr=1.2e-2
  token_ngrams: >-
    model=token_ngrams_tiny model.width=32 model.layers=1 model.vocab_size=512 optimizer.muon_lr=0.04 optimizer.lr=6e-3
    optimizer.sparse_hash_updates=true
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      trainer.max_flops: 2e11,6.3e11,2e12
      arm: blt,blt_no_latent,hnet,hnet_no_latent,token,token_ngrams
