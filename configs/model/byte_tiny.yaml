# A plain byte transformer.
defaults:
  - entropy_tiny

window: null
rope_theta: 500000.0
