defaults:
  - /optimizer/adamw@_here_
