defaults:
  - entropy

rule: accumulated
