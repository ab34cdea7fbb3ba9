# The paper's 4B.
defaults:
  - blt_tiny

context: 8192
encoder: {width: 1024, heads: 16, window: 512, ffn_multiple: 256}
latent: {layers: 36, width: 3072, heads: 24}
decoder: {layers: 9}
ngrams: {rows: 500002}
cross_attention: {k: 3}
