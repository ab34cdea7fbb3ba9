# The paper's 1B.
defaults:
  - blt

context: 8192
encoder: {width: 1024, heads: 16, window: 512}
latent: {layers: 25, width: 2048, heads: 16}
decoder: {layers: 9}
