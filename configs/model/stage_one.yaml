# Whichever entropy.model names: the default of stage=entropy_lm.
defaults:
  - /model/${entropy/model}@_here_
