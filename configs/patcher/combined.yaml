defaults:
  - entropy

rule: combined
min_rise: 0.0 # the threshold on H[i] - H[i-1]; the one on H[i] is calibrated
