kind: strided
patch_size: 1
