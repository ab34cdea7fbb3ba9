kind: space
max_length: null
