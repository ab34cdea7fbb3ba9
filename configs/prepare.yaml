# blt prepare takes the keys of blt train (see `blt train --help`), and builds the stores that they need.
# With stage=blt or entropy_model=DIR, that includes the entropies.
defaults:
  - train
  - _self_

workers: null # processes that build shards; by default one per core
