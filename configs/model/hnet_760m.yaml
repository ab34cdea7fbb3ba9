# The paper's smaller model with one stage. Its target there is patcher.patch_size=6.
defaults:
  - hnet

context: 8192
encoder: {layers: 4, width: 1024, heads: 16, mixer: mamba2}
latent: {layers: 22, width: 1536, heads: 16}
