# The loss of shakespeare.yaml in a fraction of its steps, with Llama's blocks and Muon.
_base_: llama_tiny

Engine:
  max_steps: 400
  logging_freq: 50
  eval_freq: 500
  eval_iters: -1
  save_load:
    output_dir: output/shakespeare_muon

Model:
  num_key_value_heads: 4

Data:
  Train:
    dataset:
      input_dir: data/tinyshakespeare.txt

Optimizer:
  name: Muon
  lr: {name: WarmupStableDecay, learning_rate: 4e-3, warmup: 30, decay: 0.4}
