defaults:
  - /entropy_defaults@_here_
