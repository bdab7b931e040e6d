# GPT-3 13B's size, on 16 GPUs or a multiple of that.
_base_: gpt_base.yaml

Global:
  global_batch_size: 512
  micro_batch_size: 4

Engine:
  save_load:
    output_dir: output/gpt_13B

Model:
  num_layers: 40
  hidden_size: 5120
  num_attention_heads: 40
  use_recompute: true
  sequence_parallel: true

Optimizer:
  lr:
    max_lr: 1e-4

Distributed:
  mp_degree: 2
  sharding:
    sharding_degree: 8
    sharding_stage: 1
