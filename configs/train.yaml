# blt train [key=value …]    Add -m to sweep over key=a,b,c. docs/reference.md links each key to the manual.
defaults:
  # A NAME_defaults config is made from a dataclass (see blt/compose.py).
  - run_defaults
  - _self_
  - data: default
  - patcher: entropy
  - model: blt_tiny
  - optimizer: adamw
  - entropy/model: entropy_tiny
  - entropy/optimizer: muon
  - trainer: default
  - logger: csv
  - objective: null
  - callbacks: null
  - experiment: null
  # Last, so that stage=entropy_lm takes an experiment's entropy.* settings as its own.
  - stage: both
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

run_dir: null # outputs/<stage>/<time>; an unfinished run's folder resumes it
cache_dir: ${oc.env:BLT_CACHE_DIR,.cache/blt}
seed: 0
arm: null # one of arms, which a study defines
arms: {}
study: {} # values that a study's other keys refer to, such as a width
control: null # the keys of a sweep that follows a study's own

# Stage 1, when both stages run.
entropy:
  max_steps: 300
  max_flops: null
  max_passes: null # epochs
  batch_bytes: 4096

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${sweep_dir:${run_dir}}
    subdir: ${hydra.job.num}
