# @package _global_
defaults:
  - paper_1b
  - override /model: blt_400m
