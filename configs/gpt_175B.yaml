# GPT-3's size, on 128 GPUs or a multiple of that.
_base_: gpt_base.yaml

Global:
  global_batch_size: 1536
  micro_batch_size: 1

Engine:
  save_load:
    output_dir: output/gpt_175B

Model:
  num_layers: 96
  hidden_size: 12288
  num_attention_heads: 96
  use_recompute: true
  recompute_granularity: core_attn
  sequence_parallel: true

Optimizer:
  lr:
    max_lr: 6e-5

Distributed:
  mp_degree: 8
  pp_degree: 16
