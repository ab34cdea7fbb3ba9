_target_: examples.patcher.RareBytes
patch_size: 4.5
