# Sized for an hour on one GPU. Set the run's length and batch to match.
defaults:
  - hnet

context: 2048
encoder: {layers: 2, width: 256, heads: 4, mixer: mamba2, state_size: 64, ffn_multiple: 64}
latent: {layers: 8, width: 512, heads: 8}
