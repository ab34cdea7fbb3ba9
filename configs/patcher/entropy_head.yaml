defaults:
  - /entropy_head_defaults@_here_
