# The paper's smaller model with two stages.
defaults:
  - hnet_760m
  - override /patcher@_global_.patcher: learned_short

latent: {layers: 26}
middle:
  patch_size: 3.0
  encoder: {layers: 5, width: 1024, heads: 16, window: 1024, mixer: [attention, mamba2, mamba2, mamba2, mamba2]}
  decoder: {layers: 5, width: 1024, heads: 16, window: 1024, mixer: [mamba2, mamba2, mamba2, mamba2, attention]}
