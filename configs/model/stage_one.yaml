# Whichever entropy.model names: the default of stage=entropy_lm.
defaults:
  - /entropy/model@_here_: ${entropy/model}
