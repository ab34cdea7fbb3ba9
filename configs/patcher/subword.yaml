kind: subword
tokenizer: bpe # bpe, wordpiece or unigram to train one; or a path or hub name
vocab_size: 8192
max_length: null
