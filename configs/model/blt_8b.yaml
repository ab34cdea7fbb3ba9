# The paper's 8B.
defaults:
  - blt

context: 8192
encoder: {width: 1280, heads: 20, window: 512}
latent: {layers: 32, width: 4096, heads: 32}
decoder: {layers: 6}
cross_attention: {k: 4}
