defaults:
  - spacebyte_tiny

encoder: {width: 32}
latent: {width: 64}
