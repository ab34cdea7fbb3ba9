# The released entropy model.
defaults:
  - entropy_tiny

context: 8192
layers: 14
width: 768
heads: 12
window: 512
ffn_multiple: 256
