defaults:
  - model_choice
  - _self_

dtype: float32 # or bfloat16, float16; or int8, which is the fastest on a CPU
