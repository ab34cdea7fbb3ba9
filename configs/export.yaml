# blt export output=FOLDER [key=value …]
defaults:
  - model_keys
  - _self_

output: ???
