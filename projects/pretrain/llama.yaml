# A Llama of 1.3M weights, on the tutorial's token files.
_base_: llama_tiny

Global:
  global_batch_size: 16

Engine:
  max_steps: 1000
  max_time: 10m
  eval_freq: 200
  eval_iters: -1
  early_stopping: {patience: 3}
  save_load: {output_dir: output/pretrain}

Model:
  tokenizer: output/tokenizer
  max_position_embeddings: 128

Data:
  Train:
    dataset: {input_dir: output/tokens, split: [90, 10, 0]}

Optimizer:
  lr: {max_lr: 1.5e-3}
