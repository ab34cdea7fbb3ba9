defaults:
  - /model/entropy_cnn@_here_
