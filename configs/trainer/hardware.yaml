defaults:
  - /hardware_defaults@_here_
