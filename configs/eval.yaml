# blt eval [key=value …]    checkpoint=[A,B] scores several models side by side. Add -m to sweep over key=a,b,c.
# With no data, sets or tasks, it scores the held-out part of what the model was trained on.
defaults:
  - model_keys
  - data: default
  - _self_
  - trainer: null
  - suite: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

output: null # a JSON file; by default under outputs/eval

split: auto # all of data.path; or valid, for only the part that training holds out
sets: null # {name: path, …}
max_bytes: null # score an evenly spread sample of each set
batch_bytes: 8192 # scored at once
latent_use: false # also score without the latent model's output, by place in a patch and by patch length

tasks: [] # names in lm-eval, or local files and folders
num_fewshot: null # solved examples before each item of a task
target_delimiter: null # before the answer in a local task: a space, or nothing for a model that was trained on pairs
apply_chat_template: null # by default for local tasks, if the model was trained here on conversations
limit: null # items per task
noise: [] # any of antspeak, drop, random_case, repeat, upper_case; for sets and tasks
noise_on: both # of a task; or prompt, completion
seed: 0 # of the noise, and of what a task samples
run_code: false # allow tasks that run the code the model writes

cache_dir: ${oc.env:BLT_CACHE_DIR,.cache/blt}
trainer:
  devices: 1 # each scores a share; trainer=fsdp also shards the model over them

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${sweep_dir:null}
