# token_lean in any size: all else follows from width.
defaults:
  - token_lean

context: 2048
heads: 2
ffn_width: ${times:4,${.width}}
