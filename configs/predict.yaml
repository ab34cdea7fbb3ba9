# blt predict data.path=FILE [key=value …]    Writes a line of JSON for each record, or for each line of a plain file.
defaults:
  - model_keys
  - data: default
  - _self_

text: null # one text, in place of a file
probabilities: false # add those of all labels
output: null # a new file; by default standard output
