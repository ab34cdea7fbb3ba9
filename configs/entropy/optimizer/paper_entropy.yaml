defaults:
  - /optimizer/paper_entropy@_here_
