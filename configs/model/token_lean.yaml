# A token model with the look-ups and block options of blt_lean.
defaults:
  - token_tiny

context: 4096
vocab_size: 512
window: 128
ffn_width: 256
activation: relu2
qk_norm: true
zero_start: true
ngrams: {sizes: [2, 3, 4], rows: 400_009, zero_start: true, recall: [1, 2, 3, 4]}
