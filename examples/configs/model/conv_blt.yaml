defaults:
  - blt_tiny

_target_: examples.convolution.ConvBLTConfig
taps: 4
