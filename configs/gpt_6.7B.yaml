# GPT-3 6.7B's size, on 16 GPUs.
_base_: gpt_base.yaml

Global:
  global_batch_size: 128
  micro_batch_size: 8

Engine:
  save_load:
    output_dir: output/gpt_6.7B

Model:
  num_layers: 32
  hidden_size: 4096
  num_attention_heads: 32
  use_recompute: true

Optimizer:
  lr:
    max_lr: 1.2e-4

Distributed:
  sharding:
    sharding_degree: 16
    sharding_stage: 2
