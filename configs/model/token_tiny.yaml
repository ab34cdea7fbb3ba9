# A transformer over subword tokens. Its context is in bytes, as every model's is.
defaults:
  - byte_tiny

kind: token_lm
tokenizer: bpe # bpe, wordpiece or unigram to train one; or a path or hub name
vocab_size: 2048 # a loaded tokenizer brings its own
