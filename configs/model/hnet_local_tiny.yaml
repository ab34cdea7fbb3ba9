# A control with no latent model: the local layers of hnet_tiny.
defaults:
  - byte_tiny

window: 64
mixer: convolution
taps: 8
state_size: 16
