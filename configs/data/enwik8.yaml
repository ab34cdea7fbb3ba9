# The standard split of enwik8. docs/data.md has the commands that make these files.
defaults:
  - default

path: data/enwik8.train
valid_path: data/enwik8.valid
format: raw
score_copies: true # as published figures do
