defaults:
  - /strided_defaults@_here_

patch_size: 1
