defaults:
  - /subword_defaults@_here_
