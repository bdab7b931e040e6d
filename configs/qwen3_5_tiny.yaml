# gpt_tiny with Qwen3.5's blocks: three have Gated DeltaNet, and the last has gated attention.
_base_: gpt_tiny.yaml

Engine:
  save_load:
    output_dir: output/qwen3_5_tiny

Model:
  architecture: qwen3_5_text
  num_key_value_heads: 2
  head_dim: 32
  linear_num_key_heads: 2
  linear_num_value_heads: 4
  linear_key_head_dim: 32
  linear_value_head_dim: 32
  ffn_hidden_size: 320
  tie_word_embeddings: true

Optimizer:
  lr:
    max_lr: 2e-3
