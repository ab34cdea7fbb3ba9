# blt publish checkpoint=MODEL repo=OWNER/NAME [key=value …]    Log in first, with hf auth login. Run it again to carry on after a break.
defaults:
  - model_keys
  - _self_

repo: ???
private: true # of a new repository
license: null # for the card, such as mit or apache-2.0
shard_bytes: 500_000_000 # the weights go up in files of about this size
cache_dir: ${oc.env:BLT_CACHE_DIR,.cache/blt} # holds the files meanwhile
