# For the study of boundaries: no n-grams, and two local layers that see eight bytes each.
defaults:
  - blt_tiny

encoder: {window: 8, qk_norm: true, zero_start: true}
decoder: {layers: 1}
ngrams: {sizes: []}
