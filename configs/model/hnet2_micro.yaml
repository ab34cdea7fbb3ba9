defaults:
  - hnet2_tiny

encoder: {width: 32}
latent: {width: 64}
