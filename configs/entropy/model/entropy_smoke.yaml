defaults:
  - /model/entropy_smoke@_here_
