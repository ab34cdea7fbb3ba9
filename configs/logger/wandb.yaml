# Offline when there is no key. metrics.csv is written too.
defaults:
  - /logger_defaults@_here_

name: wandb
