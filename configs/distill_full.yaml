# As distill, but all weights are trained, as a pruned model needs.
_base_: distill.yaml

Engine:
  save_load:
    output_dir: output/distill_full

Model:
  lora: null

Optimizer:
  lr:
    learning_rate: 1e-4
