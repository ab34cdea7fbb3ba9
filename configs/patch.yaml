# blt patch text="Any text, as it is" [key=value …]
# With data.path and no text: patch sizes over a corpus.
defaults:
  - data: default
  - patcher: null
  - _self_

checkpoint: null # a run, a model folder or a hub id; by default the newest finished model
device: auto
dtype: float32 # or bfloat16, float16
threshold: null # another entropy threshold than the model was trained with
trust_code: false # let the model import the custom patcher that it names

text: null # or file=PATH, or standard input
file: null
max_bytes: 1_000_000 # the longest text, and the size of a corpus's sample

# By default the model's own patcher, or the one that patcher= names. To compare several:
# [model,monotonic,space,strided:4,subword:openai-community/gpt2,entropy:ANOTHER_RUN]
schemes: []
patch_size: null # what entropy rules are calibrated to, 4.5 by default; alone, it means schemes=[entropy]

output: null # .png, .svg, .html or .json
json: false # print JSON instead
cache_dir: ${oc.env:BLT_CACHE_DIR,.cache/blt}
