# The paper's 1B.
defaults:
  - blt_tiny

context: 8192
encoder: {width: 1024, heads: 16, window: 512, ffn_multiple: 256}
latent: {layers: 25, width: 2048, heads: 16}
decoder: {layers: 9}
ngrams: {rows: 500002}
cross_attention: {k: 2}
