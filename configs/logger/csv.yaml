defaults:
  - /logger_defaults@_here_
