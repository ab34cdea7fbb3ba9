# @package _global_
stage: blt
