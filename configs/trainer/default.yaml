# The length and batch are for a laptop.
defaults:
  - /trainer_defaults@_here_

max_steps: 450
batch_bytes: 4096
