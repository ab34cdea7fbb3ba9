# The number is the gigabits per second of one node. The presets take 80% of it.
defaults:
  - /network_defaults@_here_
