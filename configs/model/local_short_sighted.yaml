# A control with no latent model: the local layers of blt_short_sighted.
defaults:
  - byte_tiny

window: 8
qk_norm: true
zero_start: true
