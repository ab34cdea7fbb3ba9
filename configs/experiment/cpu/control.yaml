# @package _global_
# The positive control: ways to cut, on the text of benchmarks/copy_task.py. Every arm reads the same bytes.
defaults:
  - cpu/base
  - override /model: blt_short_sighted

model:
  context: 256
  encoder: {width: 32, mixer: convolution, taps: 4}
  latent: {layers: 1, width: 64}
  decoder: {mixer: convolution}
data:
  score_copies: true # every document is made of the same few phrases
entropy:
  max_flops: 5e10
calibration_tolerance: 0.15 # this text has few distinct entropies
trainer:
  max_flops: null
  max_steps: 400
  final_valid_bytes: 16_384
arms:
  placed: patcher=space
  strided: patcher=strided patcher.patch_size=17
  entropy: patcher.patch_size=16.3
  monotonic: patcher=monotonic patcher.patch_size=16.3
  combined: patcher=combined patcher.patch_size=16.3
  accumulated: patcher=accumulated patcher.patch_size=16.3
  entropy_head: patcher=entropy_head patcher.patch_size=16.3
  hnet: model=hnet_short_sighted patcher.patch_size=16.3 model.ratio_weight=0.2
  # What the gain depends on.
  entropy_head_longer: patcher=entropy_head patcher.patch_size=16.3 trainer.max_steps=800
  hnet_longer: model=hnet_short_sighted patcher.patch_size=16.3 model.ratio_weight=0.2 trainer.max_steps=800
  hnet_at_letters: model=hnet_short_sighted patcher=custom patcher._target_=benchmarks.copy_task.AtLetters
  large_entropy_model: patcher.patch_size=16.3 entropy.model.layers=2 entropy.model.width=64 entropy.max_flops=6e11
  large_with_max_length: >-
    patcher.patch_size=16.3 entropy.model.layers=2 entropy.model.width=64 entropy.max_flops=6e11 patcher.max_length=24
  mean_pooling: patcher.patch_size=16.3 model.pooling=mean
  no_cross_attention: patcher.patch_size=16.3 model.cross_attention.encoder=none model.cross_attention.decoder=none
  strided_far_sighted: patcher=strided patcher.patch_size=17 model.encoder.taps=12
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2
      arm: "placed,strided,entropy,monotonic,combined,accumulated,entropy_head,hnet,\
        entropy_head_longer,hnet_longer,hnet_at_letters,\
        large_entropy_model,large_with_max_length,mean_pooling,no_cross_attention,strided_far_sighted"
