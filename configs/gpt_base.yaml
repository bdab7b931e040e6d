# What the full-size GPT configurations share. docs/configuration.md lists every key.
Engine:
  max_steps: 500000
  logging_freq: 1
  eval_freq: 500
  eval_iters: 10
  mix_precision:
    enable: true  # on a GPU
  save_load:
    save_steps: 1000

Model:
  max_position_embeddings: 1024

Data:
  Train:
    dataset:
      input_dir:  # your text or token files; unset means the built-in corpus
      split: [969, 30, 1]

Optimizer:
  name: AdamW
  weight_decay: 0.1
  beta1: 0.9
  beta2: 0.95
  grad_clip:
    clip_norm: 1.0
  lr:
    name: CosineAnnealingWithWarmupDecay
    warmup_rate: 0.01
    decay_steps: 360000
