# Whichever entropy.optimizer names: the default of stage=entropy_lm.
defaults:
  - /entropy/optimizer@_here_: ${entropy/optimizer}
