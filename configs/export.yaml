# blt export output=FOLDER [key=value …]
defaults:
  - model_keys
  - _self_

output: ???
wrapper: false # use the wrapper, also if transformers has the model's own form
