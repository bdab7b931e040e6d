# GPT-2 small.
_base_: gpt_base.yaml

Global:
  global_batch_size: 8
  micro_batch_size: 1  # fits anywhere; raise it on a GPU

Engine:
  save_load:
    output_dir: output/gpt_124M

Model:
  num_layers: 12
  hidden_size: 768
  num_attention_heads: 12

Optimizer:
  lr:
    max_lr: 3e-4
