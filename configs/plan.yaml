# blt plan takes the keys of blt train (see `blt train --help`), and allocates nothing.
defaults:
  - train
  - _self_

nodes: 1
flops_per_second: null # of one device; by default 4e14 for GPUs and 6e10 for trainer.accelerator=cpu
bytes_per_second: null # of the whole job, if you have measured it
output: null # a JSON file
