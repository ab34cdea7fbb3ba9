# blt patch text="Any text, as it is" [key=value …]
# With data.path and no text: patch sizes over a corpus.
defaults:
  - model_choice
  - data: default
  - patcher: null
  - _self_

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
