# As grpo, but all weights are trained.
_base_: grpo.yaml

Engine:
  save_load:
    output_dir: output/grpo_full

Model:
  lora: null

Optimizer:
  lr:
    learning_rate: 1e-6
