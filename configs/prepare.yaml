# blt prepare takes the keys of blt train, and builds the stores that they need.
# With stage=blt or entropy_model=DIR, that includes the entropies.
defaults:
  - train
  - _self_

workers: null # processes that build shards; by default one per core
show: 0 # print the first few documents of each source, as they will be trained on
refresh: false # ask the hub for each dataset's newest commit, and not keep to the one that the cache has
