# As dpo, but all weights are trained.
_base_: dpo.yaml

Engine:
  save_load:
    output_dir: output/dpo_full

Model:
  lora: null

Optimizer:
  lr:
    learning_rate: 1e-6
