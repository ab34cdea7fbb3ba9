defaults:
  - entropy

rule: combined
