# H100 SXM. In bf16 the presets take 29% of the peak FLOPs per second, as compiled blt_base reached on an H200.
# They assume 40% in fp32, and 80% of the links' rate.
defaults:
  - /gpu_defaults@_here_
