# GPT-3 XL's size, on 8 GPUs.
_base_: gpt_base.yaml

Global:
  global_batch_size: 64
  micro_batch_size: 8

Engine:
  save_load:
    output_dir: output/gpt_1.3B

Model:
  num_layers: 24
  hidden_size: 2048
  num_attention_heads: 16
  use_recompute: true

Optimizer:
  lr:
    max_lr: 2e-4

Distributed:
  dp_degree: 8
