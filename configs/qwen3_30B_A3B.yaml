# Qwen3 30B-A3B's shape, from scratch with Muon in bfloat16 on 64 GPUs of 80 GB.
_base_: qwen3_0.6B.yaml

Global:
  global_batch_size: 1024
  micro_batch_size: 1

Engine:
  save_load:
    output_dir: output/qwen3_30B_A3B

Model:
  architecture: qwen3_moe
  num_layers: 48
  hidden_size: 2048
  num_attention_heads: 32
  num_key_value_heads: 4
  ffn_hidden_size: 768
  moe_configs: {num_experts: 128, top_k: 8, norm_topk_prob: true}
  tie_word_embeddings: false

Optimizer:
  name: Muon

Distributed:
  dp_degree: 1
  pp_degree: 8
  ep_degree: 8
  sharding:
    sharding_degree: 8
    sharding_stage: 1
