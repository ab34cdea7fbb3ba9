# For the first of two stages.
defaults:
  - learned

patch_size: 3.0
