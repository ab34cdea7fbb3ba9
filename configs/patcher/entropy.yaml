kind: entropy
rule: global
patch_size: 4.5
threshold: null # in nats; by default calibrated to patch_size
max_length: null
reset_at_newline: false
