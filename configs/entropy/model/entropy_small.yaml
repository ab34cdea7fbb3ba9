defaults:
  - /model/entropy_small@_here_
