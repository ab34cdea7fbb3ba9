# The paper's 4B.
defaults:
  - blt

context: 8192
encoder: {width: 1024, heads: 16, window: 512}
latent: {layers: 36, width: 3072, heads: 24}
decoder: {layers: 9}
cross_attention: {k: 3}
