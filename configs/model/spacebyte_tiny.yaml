# SpaceByte as the paper approximates it: space patches, no n-grams, no cross-attention.
defaults:
  - blt_tiny
  - override /patcher@_global_.patcher: space

ngrams: {sizes: []}
cross_attention: {encoder: none, decoder: none}
