# blt generate prompt="Any text, as it is" [key=value …]
defaults:
  - model_keys
  - sampling_defaults
  - _self_

prompt: null # or file=PATH, or standard input
file: null
raw: false # write any bytes, instead of valid UTF-8 and a newline
stop: null # taken as typed; repeat it for several
