# Python's standard library, until data.path or data.hub names other data.
defaults:
  - /data_defaults@_here_
