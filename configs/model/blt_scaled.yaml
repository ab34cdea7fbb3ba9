# blt_lean in any size: all else follows from encoder.width.
defaults:
  - blt_lean

context: 2048
encoder: {ffn_width: "${.width}"}
latent: {width: "${times:2,${..encoder.width}}", ffn_width: "${times:4,${..encoder.width}}"}
decoder: {ffn_width: "${times:4,${..encoder.width}}"}
