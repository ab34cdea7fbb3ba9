defaults:
  - /model/entropy_tiny@_here_
