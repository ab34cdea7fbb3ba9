# @package _global_
stage: both
