# As classify, but all weights are trained.
_base_: classify.yaml

Engine:
  save_load:
    output_dir: output/classify_full

Model:
  lora: null

Optimizer:
  lr:
    learning_rate: 2e-5
