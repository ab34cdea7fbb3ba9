defaults:
  - /space_defaults@_here_
