# Sized for an hour on one GPU. Set the run's length and batch to match.
defaults:
  - blt

context: 2048
encoder: {width: 256, heads: 4, window: 512, ffn_multiple: 64}
latent: {layers: 8, width: 512, heads: 8}
decoder: {layers: 3}
ngrams: {rows: 50002}
