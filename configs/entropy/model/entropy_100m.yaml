defaults:
  - /model/entropy_100m@_here_
