defaults:
  - byte_tiny

context: 8192
layers: 25
width: 2048
heads: 16
ffn_multiple: 256
