strategy: ddp # or fsdp; with one device, neither does anything
accelerator: auto # or cpu, cuda
devices: 1 # on each node; auto for all GPUs
precision: auto # bf16 on GPUs that have it; or fp32, bf16
micro_batch_bytes: 16384 # the most that a device takes in one pass; accumulation follows
replicate_nodes: false # fsdp: shard within each node only
attention: auto # or tiled, banded, flash
compile: false
activation_checkpointing: false
deterministic: false
workers: null # loader processes; by default 2 with a GPU and none without
