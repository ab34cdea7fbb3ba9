defaults:
  - _self_
  - data: default
  - patcher: entropy
  - model: blt_tiny
  - optimizer: adamw
  - entropy/model: entropy_tiny
  - entropy/optimizer: muon
  - trainer: default
  - logger: csv
  - experiment: null
  # Last, so that stage=entropy_lm takes an experiment's entropy.* settings as its own.
  - stage: both
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - override hydra/help: blt

run_dir: null # outputs/<stage>/<time>; an unfinished run's folder resumes it
cache_dir: ${oc.env:BLT_CACHE_DIR,.cache/blt}
seed: 0

# Stage 1, when both stages run.
entropy:
  max_steps: 300
  max_flops: null
  batch_bytes: 4096

entropy_model: null # the newest finished stage 1 for this data
entropies: stored # or live: patch each batch on the training device
calibration_tolerance: 0.02 # how far the patch size may lie from patcher.patch_size

init_from: null # any loadable model, to fine-tune
recalibrate: false # with init_from: use patcher.* instead of its own patcher
latent_from: null # a Llama whose layers start the latent transformer
trust_code: false # let init_from import the custom patcher that it names

profiler: null # pytorch for a trace, simple for a table
smoke: false # true keeps a stage 1 from being picked up by real runs

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${sweep_dir:${run_dir}}
    subdir: ${hydra.job.num}
