defaults:
  - /megabyte_defaults@_here_

context: 8192
patch_size: 4
latent: {layers: 25, width: 2048, heads: 16}
decoder: {layers: 10, width: 1024, heads: 16}
