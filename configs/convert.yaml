# blt convert checkpoint=TOKEN_MODEL output=FOLDER [key=value …]
checkpoint: ??? # a model of the Llama family by hub name or folder, or a token model of ours
output: ???
seed: 0 # of the added layers' first weights
trust_code: false # lets the model import the classes that it names

# The added layers. Each stack takes the keys of any stack, with + if they are not listed here.
model:
  encoder: {layers: 1, width: 128, heads: 4, mixer: convolution, activation: relu2, ffn_multiple: 32}
  decoder:
    layers: 3
    width: ${..encoder.width}
    heads: ${..encoder.heads}
    mixer: [attention, convolution, attention]
    window: 128
    rope_theta: 10000
    activation: relu2
    ffn_multiple: 32
  ngrams: {sizes: [2, 3, 4, 5, 6, 8], rows: 30000, recall: [1, 2, 3, 5], average: false, zero_start: true}
