# Minutes on a laptop.
defaults:
  - blt

context: 512
encoder: {width: 64, heads: 2, window: 64, ffn_multiple: 16}
latent: {layers: 2, width: 128, heads: 4}
decoder: {layers: 2}
ngrams: {rows: 20000}
