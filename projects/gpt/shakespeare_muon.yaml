# The loss of shakespeare.yaml in a fraction of its steps, with Llama's blocks and Muon.
_base_: llama_tiny_muon

Engine:
  logging_freq: 50
  eval_freq: 300
  eval_iters: -1
  save_load:
    output_dir: output/shakespeare_muon

Data:
  Train:
    dataset:
      input_dir: data/tinyshakespeare.txt
