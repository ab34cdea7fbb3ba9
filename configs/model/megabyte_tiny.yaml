defaults:
  - /megabyte_defaults@_here_

context: 512
patch_size: 4
latent: {layers: 2, width: 128, heads: 4, ffn_multiple: 16}
decoder: {layers: 2, width: 64, heads: 2, ffn_multiple: 16}
