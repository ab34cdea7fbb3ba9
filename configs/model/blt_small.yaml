# An hour on one GPU.
defaults:
  - blt_tiny

context: 2048
encoder: {width: 256, heads: 4, window: 512, ffn_multiple: 64}
latent: {layers: 8, width: 512, heads: 8}
decoder: {layers: 3}
ngrams: {rows: 50002}
cross_attention: {k: 2}
