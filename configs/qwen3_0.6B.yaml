# Qwen3 0.6B's shape, from scratch in bfloat16 on 8 GPUs.
_base_: gpt_base.yaml

Global:
  global_batch_size: 256
  micro_batch_size: 2

Engine:
  mix_precision:
    dtype: bfloat16
  save_load:
    output_dir: output/qwen3_0.6B

Model:
  architecture: qwen3
  tokenizer:  # required: the one that made your token files, of at most vocab_size tokens
  vocab_size: 151936
  num_layers: 28
  hidden_size: 1024
  num_attention_heads: 16
  num_key_value_heads: 8
  head_dim: 128
  ffn_hidden_size: 3072
  tie_word_embeddings: true
  max_position_embeddings: 40960
  rope_theta: 1000000

Data:
  Train:
    dataset:
      max_seq_len: 4096
      mask_documents: true

Optimizer:
  lr:
    max_lr: 6e-4

Distributed:
  dp_degree: 8
