# nanoGPT's small CPU run. Name your copy of tiny Shakespeare with -o Data.Train.dataset.input_dir=...
_base_: gpt_tiny

Engine:
  max_steps: 2000
  logging_freq: 100
  eval_freq: 500
  eval_iters: -1
  save_load:
    output_dir: output/shakespeare

Data:
  Train:
    dataset:
      input_dir: data/tinyshakespeare.txt

Optimizer:
  lr:
    decay_steps: 2000
