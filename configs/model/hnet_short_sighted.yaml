# With the local layers of blt_short_sighted.
defaults:
  - hnet_tiny

encoder: {mixer: attention, window: 8, qk_norm: true, zero_start: true}
rates_by_stage: false
