# Sized for a day on one GPU. Set the run's length and batch to match.
defaults:
  - blt

context: 4096
encoder: {width: 512, heads: 8, window: 512}
latent: {layers: 12, width: 1024, heads: 16}
decoder: {layers: 5}
ngrams: {rows: 100002}
