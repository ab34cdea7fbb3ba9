# blt chat [key=value …]    Each line that you type, or that standard input holds, is one message.
defaults:
  - model_keys
  - sampling_defaults
  - _self_

system: null # the system prompt, taken as typed
prompt: null # one message, after whose reply the chat ends
max_new_bytes: 2048
stop: null # taken as typed; repeat it for several
