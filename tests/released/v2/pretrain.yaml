# The base of tune.yaml's runs, which they took at its second step.
Global: {global_batch_size: 2, seed: 1}
Engine: {max_steps: 2, logging_freq: 1, save_load: {output_dir: base, keep_last: 1}}
Model:
  architecture: llama
  tokenizer: bytes
  hidden_size: 4
  ffn_hidden_size: 4
  num_layers: 1
  num_attention_heads: 2
  max_position_embeddings: 64
  tie_word_embeddings: true
  initializer_range: 0.5
Data: {Train: {dataset: {input_dir: text.txt, max_seq_len: 8}}}
Optimizer: {name: SGD, lr: {name: Constant, learning_rate: 0.1}}
