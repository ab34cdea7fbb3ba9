# blt plan takes the keys of blt train, and allocates nothing.
defaults:
  - train
  - gpu: h100 # one device's memory, the rates that compiled training reaches, and what it can send within its node
  - network: infiniband_3200 # what one node can send to the others
  - _self_

nodes: 1 # each has trainer.devices devices
flops_per_second: null # of one device; by default the gpu's, or 6e10 for trainer.accelerator=cpu
bytes_per_second: null # of the whole job in training, if you have measured it
output: null # a JSON file
