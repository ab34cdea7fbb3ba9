defaults:
  - byte_1b

kind: token_lm
tokenizer: bpe
vocab_size: 128000
