# A model that learns to spell in a minute on a laptop, with nothing to download.
Global:
  global_batch_size: 12

Engine:
  max_steps: 1000
  logging_freq: 50
  eval_freq: 250
  eval_iters: 20
  save_load:
    output_dir: output/gpt_tiny
    save_steps: 250

Model:
  tokenizer: bytes
  num_layers: 4
  hidden_size: 128
  num_attention_heads: 4
  max_position_embeddings: 64
  hidden_dropout_prob: 0
  attention_probs_dropout_prob: 0

Data:
  Train:
    dataset:
      input_dir:  # your text or token files; unset means the built-in corpus
      split: [90, 10, 0]

Optimizer:
  weight_decay: 0.1
  beta2: 0.99
  grad_clip:
    clip_norm: 1.0
  lr:
    name: CosineAnnealingWithWarmupDecay
    max_lr: 1e-3
    warmup_rate: 0.05
    decay_steps: 1000

Generation:
  temperature: 0.7
  max_dec_len: 48
