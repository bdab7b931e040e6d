# The shape of Qwen3.5-35B-A3B's language model, from scratch in bfloat16 on 64 GPUs of 80 GB.
# To continue its pretraining instead, add --model Qwen/Qwen3.5-35B-A3B-Base and lower max_lr.
_base_: qwen3_5_0.8B.yaml

Global:
  global_batch_size: 1024
  micro_batch_size: 1

Engine:
  save_load:
    output_dir: output/qwen3_5_35B_A3B

Model:
  architecture: qwen3_5_moe_text
  num_layers: 40
  hidden_size: 2048
  num_attention_heads: 16
  linear_num_value_heads: 32
  ffn_hidden_size: 512
  moe_configs: {num_experts: 256, top_k: 8, shared_ffn_hidden_size: 512}
  tie_word_embeddings: false

Optimizer:
  lr:
    max_lr: 3e-4

Distributed:
  dp_degree: 1
  pp_degree: 8
  ep_degree: 8
  sharding:
    sharding_degree: 8
    sharding_stage: 1
