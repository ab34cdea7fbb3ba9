# Only big enough to show that everything runs.
defaults:
  - blt

context: 128
encoder: {width: 32, heads: 2, window: 32, ffn_multiple: 16}
latent: {layers: 1, width: 64, heads: 2}
decoder: {layers: 1}
ngrams: {rows: 1000}
