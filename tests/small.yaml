# A run of a fraction of a second, with dropout on and clipping active.
Global: {global_batch_size: 4, seed: 7}
Engine: {max_steps: 6, logging_freq: 1}
Model:
  tokenizer: bytes
  hidden_size: 32
  num_layers: 2
  num_attention_heads: 4
  max_position_embeddings: 16
  initializer_range: 0.1
Data: {Train: {dataset: {input_dir: text.txt}}}
Optimizer:
  weight_decay: 0.1
  grad_clip: {clip_norm: 0.5}
  lr: {name: Constant, learning_rate: 3e-3}
