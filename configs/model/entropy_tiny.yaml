# Under a minute on a laptop.
defaults:
  - /byte_lm_defaults@_here_

context: 512
layers: 2
width: 64
heads: 2
window: 64
ffn_multiple: 16
rope_theta: 10000.0
