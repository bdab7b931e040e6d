# The shape of Qwen3.5-0.8B's language model, from scratch in bfloat16 on 8 GPUs.
# To continue its pretraining instead, add --model Qwen/Qwen3.5-0.8B-Base and lower max_lr.
_base_: gpt_base.yaml

Global:
  global_batch_size: 256
  micro_batch_size: 2

Engine:
  mix_precision:
    dtype: bfloat16
  save_load:
    output_dir: output/qwen3_5_0.8B

Model:
  architecture: qwen3_5_text
  tokenizer:  # required: the one that made your token files, of at most vocab_size tokens
  vocab_size: 248320
  num_layers: 24  # every fourth has attention, and the others have Gated DeltaNet
  hidden_size: 1024
  num_attention_heads: 8
  num_key_value_heads: 2
  head_dim: 256
  linear_num_key_heads: 16
  linear_num_value_heads: 16
  ffn_hidden_size: 3584
  tie_word_embeddings: true
  max_position_embeddings: 262144
  rope_theta: 10000000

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
