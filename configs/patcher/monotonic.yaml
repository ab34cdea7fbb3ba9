defaults:
  - entropy

rule: monotonic
