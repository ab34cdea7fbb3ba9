# What all H-Net presets share. The decoder follows the encoder, and the sizes are left to them.
defaults:
  - /hnet_defaults@_here_
  - override /patcher@_global_.patcher: learned

latent:
  ffn_multiple: ${..encoder.ffn_multiple}
  dropout: ${..encoder.dropout}
  qk_norm: ${..encoder.qk_norm}
  zero_start: ${..encoder.zero_start}
  activation: ${..encoder.activation}
decoder:
  layers: ${..encoder.layers}
  width: ${..encoder.width}
  heads: ${..encoder.heads}
  window: ${..encoder.window}
  mixer: ${..encoder.mixer}
  taps: ${..encoder.taps}
  state_size: ${..encoder.state_size}
  ffn_width: ${..encoder.ffn_width}
  ffn_multiple: ${..encoder.ffn_multiple}
  dropout: ${..encoder.dropout}
  qk_norm: ${..encoder.qk_norm}
  zero_start: ${..encoder.zero_start}
  activation: ${..encoder.activation}
