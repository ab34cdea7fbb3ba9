# What all BLT presets share. The decoder follows the encoder, and the sizes are left to them.
defaults:
  - /blt_defaults@_here_

encoder: {layers: 1}
latent:
  ffn_multiple: ${..encoder.ffn_multiple}
  dropout: ${..encoder.dropout}
  qk_norm: ${..encoder.qk_norm}
  zero_start: ${..encoder.zero_start}
  activation: ${..encoder.activation}
decoder:
  width: ${..encoder.width}
  heads: ${..encoder.heads}
  kv_heads: ${..encoder.kv_heads}
  window: ${..encoder.window}
  ffn_width: ${..encoder.ffn_width}
  ffn_multiple: ${..encoder.ffn_multiple}
  rope_theta: ${..encoder.rope_theta}
  norm_eps: ${..encoder.norm_eps}
  dropout: ${..encoder.dropout}
  qk_norm: ${..encoder.qk_norm}
  zero_start: ${..encoder.zero_start}
  activation: ${..encoder.activation}
