# Sees two bytes. A patcher keeps it as a lookup table.
defaults:
  - /byte_cnn_defaults@_here_

context: 512
layers: 2
width: 64
