# ERNIE-4.5-0.3B's shape, from scratch in bfloat16 on 8 GPUs.
# To continue its pretraining instead, add --model baidu/ERNIE-4.5-0.3B-Base-PT and lower max_lr.
_base_: gpt_base.yaml

Global:
  global_batch_size: 256
  micro_batch_size: 4

Engine:
  mix_precision:
    dtype: bfloat16
  save_load:
    output_dir: output/ernie4_5_0.3B

Model:
  architecture: ernie4_5
  tokenizer:  # required: the one that made your token files, of at most vocab_size tokens
  vocab_size: 103424
  num_layers: 18
  hidden_size: 1024
  num_attention_heads: 16
  num_key_value_heads: 2
  head_dim: 128
  ffn_hidden_size: 3072
  max_position_embeddings: 131072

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
