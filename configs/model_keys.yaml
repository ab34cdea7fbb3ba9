defaults:
  - model_choice
  - _self_

dtype: float32 # or bfloat16, float16; or, to run a model on a CPU, int8, which is the fastest
