"""The byte LM, BLT and the baselines."""
