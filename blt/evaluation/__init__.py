"""Bits per byte, tasks and robustness."""
