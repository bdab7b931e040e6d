# Llama 3.1 8B's shape, from scratch in bfloat16 on 64 GPUs of 80 GB.
_base_: gpt_base.yaml

Global:
  global_batch_size: 512
  micro_batch_size: 1

Engine:
  mix_precision:
    dtype: bfloat16
  save_load:
    output_dir: output/llama3_8B

Model:
  architecture: llama
  tokenizer:  # required: the one that made your token files, of at most vocab_size tokens
  vocab_size: 128256
  num_layers: 32
  hidden_size: 4096
  num_attention_heads: 32
  num_key_value_heads: 8
  ffn_hidden_size: 14336
  norm_epsilon: 1e-5
  sequence_parallel: true
  max_position_embeddings: 131072
  rope_theta: 500000
  rope_scaling:
    rope_type: llama3
    factor: 8
    original_max_position_embeddings: 8192

Data:
  Train:
    dataset:
      max_seq_len: 8192
      mask_documents: true

Optimizer:
  lr:
    max_lr: 3e-4

Distributed:
  dp_degree: 4
  mp_degree: 2
  sharding:
    sharding_degree: 8
    sharding_stage: 1
