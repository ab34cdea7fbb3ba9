defaults:
  - megabyte_tiny

latent: {width: 64}
decoder: {width: 32}
