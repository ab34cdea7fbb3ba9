defaults:
  - /optimizer/muon@_here_
