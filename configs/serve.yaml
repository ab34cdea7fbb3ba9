# blt serve [key=value …]    See docs/serving.md.
defaults:
  - model_keys
  - _self_

host: 127.0.0.1 # 0.0.0.0 for other machines too
port: 8000 # 0 for any that is free
name: blt # the model's, in requests
api_key: null # or $BLT_API_KEY, which other users of the machine cannot see
rows: 32 # the engine's slots: choices that are generated at once
cuda_graphs: false
compile: false
limits:
  max_body_bytes: 1_048_576
  max_prompt_bytes: 65_536 # of all a request's prompts together
  max_tokens: 8192 # a token is a byte
  max_queue: 256 # requests beyond one for each slot
  max_log_probs: 2_000_000 # in one answer, alternatives included
  max_stall_seconds: 5 # for which a client may send or read nothing
