# Sees two bytes. A patcher keeps it as a lookup table.
kind: byte_cnn
context: 512
layers: 2
width: 64
