# A day on one GPU.
defaults:
  - blt_tiny

context: 4096
encoder: {width: 512, heads: 8, window: 512, ffn_multiple: 256}
latent: {layers: 12, width: 1024, heads: 16}
decoder: {layers: 5}
ngrams: {rows: 100002}
cross_attention: {k: 2}
