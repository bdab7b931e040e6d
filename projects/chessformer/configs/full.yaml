# ChessFormer at full size, for a GPU. Name your rows with -o Data.Train.dataset.input_dir=PATH.
Global:
  micro_batch_size: 192

Engine:
  accumulate_steps: 8
  run_mode: epoch
  num_train_epochs: 4
  eval_iters: 50
  mix_precision:
    enable: true  # on a GPU
  save_load:
    output_dir: output/chessformer

Model:
  module: projects.chessformer.module.ChessModule
  num_layers: 20
  hidden_size: 640
  ffn_hidden_size: 1728
  num_attention_heads: 8
  hidden_dropout_prob: 0.05
  options:
    value_ratio: 4.0
    invalid_pen_ratio: 0.1

Data:
  Train:
    dataset:
      input_dir:  # JSON Lines, CSV or Parquet; if unset, Stockfish makes a small set
      split: [99, 1, 0]

Optimizer:
  grad_clip:
    clip_norm: 1.0
  lr:
    name: CosineAnnealingWithWarmupDecay
    max_lr: 1.5e-4
    warmup_rate: 0.05
