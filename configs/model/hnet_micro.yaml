# For the smallest budgets of the studies.
defaults:
  - hnet_tiny

encoder: {width: 32}
latent: {width: 64}
