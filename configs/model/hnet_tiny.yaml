# Minutes on a laptop.
defaults:
  - hnet

context: 512
encoder: {layers: 1, width: 64, heads: 2, window: 64, mixer: convolution, taps: 8, state_size: 16, ffn_multiple: 16}
latent: {layers: 2, width: 128, heads: 4}
