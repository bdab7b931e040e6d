# DeepSeek-V3's shape, from scratch in bfloat16 on 2,048 GPUs of 80 GB. It has no prediction head.
_base_: gpt_base.yaml

Global:
  global_batch_size: 15360
  micro_batch_size: 1

Engine:
  max_steps: 235000
  mix_precision:
    dtype: bfloat16
  save_load:
    output_dir: output/deepseek_v3

Model:
  architecture: deepseek_v3
  tokenizer:  # required: the one that made your token files, of at most vocab_size tokens
  vocab_size: 129280
  num_layers: 61
  hidden_size: 7168
  num_attention_heads: 128
  q_lora_rank: 1536
  kv_lora_rank: 512
  qk_nope_head_dim: 128
  qk_rope_head_dim: 64
  v_head_dim: 128
  ffn_hidden_size: 2048
  moe_configs: {num_experts: 256, top_k: 8, n_group: 8, topk_group: 4, num_shared_experts: 1}
  mlp_only_layers: [0, 1, 2]
  dense_ffn_hidden_size: 18432
  max_position_embeddings: 4096
  initializer_range: 0.006
  use_recompute: true

Data:
  Train:
    dataset:
      max_seq_len: 4096

Optimizer:
  lr:
    max_lr: 2.2e-4
    decay_steps: 235000

Distributed:
  dp_degree: 1
  pp_degree: 16
  ep_degree: 64
  sharding:
    sharding_degree: 128
    sharding_stage: 1
