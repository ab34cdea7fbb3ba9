# Few FLOPs a byte: look-ups do what they can, a convolution on each side reads them, and only the latent model attends.
defaults:
  - blt_tiny

context: 4096
encoder: {mixer: convolution, ffn_width: 64, activation: relu2, qk_norm: true, zero_start: true}
latent: {layers: 1, window: 96, ffn_width: 256}
decoder: {layers: 1, mixer: convolution, ffn_width: 256}
cross_attention: {encoder: none, decoder: none}
ngrams: {sizes: [2, 3, 4, 5, 6, 8], rows: 200_003, zero_start: true, recall: [2, 3, 4, 5, 6, 8]}
