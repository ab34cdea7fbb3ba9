# A transformer over subword tokens. Its context is in bytes, as every model's is.
defaults:
  - /token_lm_defaults@_here_

context: 512
layers: 2
width: 64
heads: 2
ffn_multiple: 16
vocab_size: 2048
