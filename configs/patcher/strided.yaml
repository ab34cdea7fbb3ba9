kind: strided
patch_size: 4
