defaults:
  - hardware

max_steps: 450 # optimizer steps
max_flops: null # a budget, from which the steps follow instead
budget_includes_entropy: true # count stage 1 and the entropy pass against max_flops
batch_bytes: 4096 # a step, over all devices; rounded down to whole rows of model.context

log_every: 10
valid_every: 250
valid_bytes: 32768
final_valid_bytes: 4_000_000 # null for all
checkpoint_every: 250
keep_checkpoints: 2
progress_bar: true
