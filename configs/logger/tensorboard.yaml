# Writes to tensorboard/ in the run folder. metrics.csv is written too.
defaults:
  - /logger_defaults@_here_

name: tensorboard
