# blt_lean at twice the FLOPs a byte.
defaults:
  - blt_lean

encoder: {width: 96, ffn_width: 96}
latent: {layers: 2}
decoder: {ffn_width: 288}
