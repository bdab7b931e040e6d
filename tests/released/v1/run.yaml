# The run that wrote checkpoint/ at its second step.
Global: {global_batch_size: 2, seed: 1}
Engine: {max_steps: 4, logging_freq: 1, save_load: {output_dir: out, save_steps: 2}}
Model:
  tokenizer: bytes
  hidden_size: 4
  num_layers: 1
  num_attention_heads: 2
  max_position_embeddings: 8
  initializer_range: 0.5
Data: {Train: {dataset: {input_dir: tokens}}}
Optimizer: {lr: {name: Constant, learning_rate: 0.1}}
