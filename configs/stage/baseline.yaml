# @package _global_
stage: baseline
