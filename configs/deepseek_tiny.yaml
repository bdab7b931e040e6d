# gpt_tiny with DeepSeek-V3's blocks: latent attention, and experts with a selection bias.
_base_: gpt_tiny.yaml

Engine:
  selection_bias_rate: 0.01  # the run is short
  save_load:
    output_dir: output/deepseek_tiny

Model:
  architecture: deepseek_v3
  kv_lora_rank: 32
  qk_nope_head_dim: 16
  qk_rope_head_dim: 16
  v_head_dim: 32
  ffn_hidden_size: 96
  moe_configs: {num_experts: 8, top_k: 2}
  mlp_only_layers: [0]
  dense_ffn_hidden_size: 352

Optimizer:
  lr:
    max_lr: 2e-3
