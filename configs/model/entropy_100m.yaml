# The released entropy model.
defaults:
  - /byte_lm_defaults@_here_

context: 8192
layers: 14
width: 768
heads: 12
window: 512
rope_theta: 10000.0
