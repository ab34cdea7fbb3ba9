# The paper's 2B.
defaults:
  - blt

context: 8192
encoder: {width: 1024, heads: 16, window: 512}
latent: {layers: 26, width: 2560, heads: 20}
decoder: {layers: 9}
cross_attention: {k: 3}
