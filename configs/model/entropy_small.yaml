# Minutes on one GPU.
defaults:
  - entropy_tiny

context: 2048
layers: 4
width: 256
heads: 4
window: 512
ffn_multiple: 64
