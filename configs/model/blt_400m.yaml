# The paper's 400M. Its 10 cross-attention heads do not divide 768, so there are 12.
defaults:
  - blt

context: 8192
encoder: {width: 768, heads: 12, window: 512}
latent: {layers: 24, width: 1280, heads: 10}
decoder: {layers: 7}
