# ERNIE-4.5-21B-A3B's shape, from scratch in bfloat16 on 32 GPUs of 80 GB.
# To continue its pretraining instead, add --model baidu/ERNIE-4.5-21B-A3B-Base-PT and lower max_lr.
_base_: ernie4_5_0.3B.yaml

Global:
  global_batch_size: 1024
  micro_batch_size: 2

Engine:
  save_load:
    output_dir: output/ernie4_5_21B_A3B

Model:
  architecture: ernie4_5_moe
  num_layers: 28
  hidden_size: 2560
  num_attention_heads: 20
  num_key_value_heads: 4
  ffn_hidden_size: 1536
  moe_configs: {num_experts: 64, top_k: 6, num_shared_experts: 2}
  mlp_only_layers: [0]
  dense_ffn_hidden_size: 12288

Optimizer:
  lr:
    max_lr: 3e-4

Distributed:
  dp_degree: 1
  pp_degree: 4
  ep_degree: 8
  sharding:
    sharding_degree: 8
    sharding_stage: 1
