# As sft, but all weights are trained.
_base_: sft.yaml

Engine:
  save_load:
    output_dir: output/sft_full

Model:
  lora: null

Optimizer:
  lr:
    learning_rate: 2e-5
