# gpt_tiny with Llama's blocks: RMSNorm, rotary positions, SwiGLU and grouped-query attention.
_base_: gpt_tiny.yaml

Engine:
  save_load:
    output_dir: output/llama_tiny

Model:
  architecture: llama
  num_key_value_heads: 2
  ffn_hidden_size: 344
  tie_word_embeddings: true

Optimizer:
  lr:
    max_lr: 2e-3
