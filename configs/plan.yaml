# blt plan takes the keys of blt train (see `blt train --help`), and allocates nothing.
defaults:
  - train
  - gpu: h100
  - network: infiniband_3200
  - _self_

nodes: 1
flops_per_second: null # of one device; by default the gpu's, or 6e10 for trainer.accelerator=cpu
bytes_per_second: null # of the whole job in training, if you have measured it
output: null # a JSON file
