# @package _global_
# A label for each word of a list, or for each byte of a text.
defaults:
  - classify

data:
  label_column: tags
  tagged: true
trainer:
  max_passes: 10
