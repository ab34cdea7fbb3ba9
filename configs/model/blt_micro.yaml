# For the smallest budgets of the studies.
defaults:
  - blt_tiny

encoder: {width: 32}
latent: {width: 64}
