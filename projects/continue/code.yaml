# Continues SmolLM2-135M on Python's code and its reference, with three new tokens.
Global:
  global_batch_size: 4
  micro_batch_size: auto

Engine:
  max_steps: 30
  logging_freq: 10
  eval_freq: 10
  eval_iters: 2
  mix_precision: {enable: true, dtype: bfloat16}
  save_load: {output_dir: output/code, keep_last: 2}

Model:
  pretrained: HuggingFaceTB/SmolLM2-135M
  added_tokens: [" self.", " isinstance(", "__init__"]

Data:
  Train:
    dataset:
      input_dir:
        - {path: output/corpus/packages.parquet, weight: 3, name: code}
        - {path: output/corpus/reference.jsonl.zst, weight: 1, name: prose}
      split: [90, 10, 0]
      max_seq_len: 256

Optimizer:
  lr: {name: Constant, learning_rate: 1e-4}
