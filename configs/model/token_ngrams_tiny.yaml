# With tables of hashed token n-grams, as large in all as those of blt_tiny.
defaults:
  - token_tiny

ngrams: {sizes: [2, 3], rows: 60013, zero_start: true}
