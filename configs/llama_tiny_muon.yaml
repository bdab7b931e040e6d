# llama_tiny with Muon, which learns in 300 steps what gpt_tiny does in 2,000.
_base_: llama_tiny.yaml

Engine:
  max_steps: 300
  logging_freq: 20
  eval_freq: 60
  save_load:
    output_dir: output/llama_tiny_muon

Model:
  initializer_range: 0.04

Optimizer:
  name: Muon
  momentum: 0.8  # so short a run needs a short memory
  lr: {name: WarmupStableDecay, learning_rate: 1e-2, warmup: 10, decay: 0.7}
