# A token model with the look-ups, block options and about the FLOPs a byte of blt_lean_wide.
defaults:
  - token_tiny

context: 4096
vocab_size: 1024
width: 128
heads: 4
window: 128
ffn_width: 512
activation: relu2
qk_norm: true
zero_start: true
ngrams: {sizes: [2, 3, 4], rows: 400_009, zero_start: true, recall: [1, 2, 3, 4]}
