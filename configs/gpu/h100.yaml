# H100 SXM. The presets take 40% of the peak FLOPs per second, and 80% of the links' rate.
defaults:
  - /gpu_defaults@_here_
