# Only big enough to show that everything runs.
defaults:
  - entropy_tiny

context: 128
layers: 1
width: 32
heads: 2
window: 32
ffn_multiple: 16
