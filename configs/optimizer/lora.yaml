# For init_from: trains low-rank adapters alone, which take higher rates than the weights would.
defaults:
  - finetune

lr: 1e-3
lora_rank: 16
