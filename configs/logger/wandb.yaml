# Offline when there is no key. metrics.csv is written too.
name: wandb
project: blt
entity: null
group: null
