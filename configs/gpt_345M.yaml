# GPT-2 medium.
_base_: gpt_base.yaml

Global:
  global_batch_size: 8
  micro_batch_size: 1  # fits anywhere; raise it on a GPU

Engine:
  save_load:
    output_dir: output/gpt_345M

Model:
  num_layers: 24
  hidden_size: 1024
  num_attention_heads: 16

Optimizer:
  lr:
    max_lr: 1.5e-4
