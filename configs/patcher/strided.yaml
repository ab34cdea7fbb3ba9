defaults:
  - /strided_defaults@_here_
