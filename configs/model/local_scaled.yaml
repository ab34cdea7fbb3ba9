# A control with no latent model, in any size: the look-ups of blt_scaled, a convolution, and attention over bytes.
defaults:
  - local_lean

context: 2048
layers: 2
mixer: [convolution, attention]
window: 128
qk_norm: true
ffn_width: ${times:3,${.width}}
