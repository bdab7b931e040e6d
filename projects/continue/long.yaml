# Doubles the merged model's context of 8,192 tokens, and takes one step beyond the old limit.
Global:
  global_batch_size: 1

Engine:
  max_steps: 1
  mix_precision: {enable: true, dtype: bfloat16}
  save_load: {output_dir: output/long}

Model:
  pretrained: output/merged
  rope_scaling: {factor: 2}
  use_recompute: true

Data:
  Train:
    dataset: {input_dir: output/corpus/packages.parquet, max_seq_len: 9216}

Optimizer:
  lr: {name: Constant, learning_rate: 2e-5}
