# Minutes on a laptop. The other BLT presets change only sizes.
kind: blt
context: 512

encoder:
  layers: 1
  width: 64
  heads: 2
  kv_heads: null
  window: 64
  ffn_width: null # 8/3 of the width, rounded up to ffn_multiple
  ffn_multiple: 16
  rope_theta: 500000.0
  norm_eps: 1e-5
latent:
  layers: 2
  width: 128
  heads: 4
  kv_heads: null
  ffn_width: null
  ffn_multiple: ${..encoder.ffn_multiple}
  rope_theta: 500000.0
  norm_eps: 1e-5
decoder:
  layers: 2
  width: ${..encoder.width}
  heads: ${..encoder.heads}
  kv_heads: ${..encoder.kv_heads}
  window: ${..encoder.window}
  ffn_width: ${..encoder.ffn_width}
  ffn_multiple: ${..encoder.ffn_multiple}
  rope_theta: ${..encoder.rope_theta}
  norm_eps: ${..encoder.norm_eps}

ngrams:
  sizes: [3, 4, 5, 6, 7, 8] # [] for none
  rows: 20000
  functions: 1
  average: true # false sums them, as the released models do
cross_attention:
  encoder: last # or none, all
  decoder: all # or none, first
  k: 2
  heads: null # as many as the encoder's
  residual_scale: 1.0 # the released models have 2
pooling: max # or mean, learned
