# A control with no latent model: the embeddings, kind of local layer and FLOPs a byte of blt_lean_wide.
defaults:
  - byte_tiny

context: 4096
mixer: convolution
layers: 3
width: 96
ffn_width: 176
activation: relu2
zero_start: true
ngrams: {sizes: [2, 3, 4, 5, 6, 8], rows: 200_003, zero_start: true, recall: [2, 3, 4, 5, 6, 8]}
