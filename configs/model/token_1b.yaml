defaults:
  - /token_lm_defaults@_here_

context: 8192
layers: 25
width: 2048
heads: 16
vocab_size: 128000
