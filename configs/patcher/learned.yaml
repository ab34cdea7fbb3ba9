defaults:
  - /learned_defaults@_here_
