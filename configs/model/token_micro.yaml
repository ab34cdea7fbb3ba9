defaults:
  - token_tiny

width: 48
