# A control with no latent model: the embeddings and the local layers of blt_1b.
defaults:
  - byte_1b

layers: 10
width: 1024
window: 512
ngrams: {sizes: [3, 4, 5, 6, 7, 8]}
