# Whichever entropy.optimizer names: the default of stage=entropy_lm.
defaults:
  - /optimizer/${entropy/optimizer}@_here_
