# Two stages. The second cuts the first one's patches.
defaults:
  - hnet_tiny
  - override /patcher@_global_.patcher: learned_short

middle:
  patch_size: 2.0
  encoder: ${..encoder}
  decoder: ${..encoder}
