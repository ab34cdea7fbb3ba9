# blt generate prompt="Any text, as it is" [key=value …]
checkpoint: null # a run, a model folder or a hub id; by default the newest finished model
device: auto
dtype: float32 # or bfloat16, float16
threshold: null # another entropy threshold than the model was trained with
trust_code: false # let the model import the custom patcher that it names

prompt: null # or file=PATH, or standard input
file: null
raw: false # write any bytes, instead of valid UTF-8 and a newline

max_new_bytes: 256
temperature: 1.0 # 0 is greedy
top_k: null
top_p: null
seed: null
stop: null # taken as typed; repeat it for several
allow_eos: true
draft: 0 # bytes a round of self-speculative decoding
