# Continues SmolLM2-135M's pretraining. Name your text with -o Data.Train.dataset.input_dir=PATH.
Global:
  global_batch_size: 4

Engine:
  max_steps: 200
  logging_freq: 5
  eval_freq: 50
  eval_iters: 4
  mix_precision:
    enable: true  # where the device has bfloat16
    dtype: bfloat16
  save_load:
    output_dir: output/smollm2_135M
    save_steps: 100
    keep_last: 1

Model:
  pretrained: HuggingFaceTB/SmolLM2-135M

Data:
  Train:
    dataset:
      input_dir:  # your text or token files; unset means the built-in corpus
      split: [95, 5, 0]
      max_seq_len: 256

Optimizer:
  weight_decay: 0.1
  grad_clip:
    clip_norm: 1.0
  lr:
    name: LinearDecayWithWarmup
    learning_rate: 1e-4
    warmup: 0.05

Generation:
  temperature: 0.7
  top_p: 0.9
  max_dec_len: 64
