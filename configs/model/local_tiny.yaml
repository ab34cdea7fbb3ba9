# A control with no latent model: the embeddings and the local layers of blt_tiny.
defaults:
  - byte_tiny

layers: 3
window: 64
ngrams: {sizes: [3, 4, 5, 6, 7, 8], rows: 20000}
