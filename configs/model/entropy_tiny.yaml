# Under a minute on a laptop.
kind: byte_lm
context: 512
layers: 2
width: 64
heads: 2
kv_heads: null
window: 64
ffn_width: null
ffn_multiple: 16
rope_theta: 10000.0
norm_eps: 1e-5
