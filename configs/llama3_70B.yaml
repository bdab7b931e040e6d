# Llama 3.1 70B's shape, from scratch in bfloat16 on 256 GPUs of 80 GB.
_base_: llama3_8B.yaml

Engine:
  save_load:
    output_dir: output/llama3_70B

Model:
  num_layers: 80
  hidden_size: 8192
  num_attention_heads: 64
  ffn_hidden_size: 28672
  virtual_pp_degree: 5

Optimizer:
  lr:
    max_lr: 1.5e-4

Distributed:
  dp_degree: 1
  mp_degree: 8
  pp_degree: 4
