# A plain byte transformer.
defaults:
  - /byte_lm_defaults@_here_

context: 512
layers: 2
width: 64
heads: 2
ffn_multiple: 16
