# A short 8-bit finetune of distilgpt2 on WikiText. -o Compress.Quantization.enable=false, with
# another output_dir, makes the same run in float.
Global:
  global_batch_size: 4

Engine:
  max_steps: 60
  save_load:
    output_dir: output/qat

Model:
  pretrained: distilbert/distilgpt2

Data:
  Train:
    dataset:
      input_dir: data/wikitext-103/wiki.valid.tokens
      max_seq_len: 128

Optimizer:
  grad_clip:
    clip_norm: 1.0
  lr:
    name: LinearDecayWithWarmup
    learning_rate: 1e-4
    warmup: 0.1

Compress:
  Quantization:
    enable: true
    weight_quantize_type: channel_wise_abs_max
    # A few inputs of the first blocks reach 45, and would leave the rest a coarse grid.
    activation_preprocess_type: PACT
    pact_alpha: 8

Offline_Eval:
  eval_path: data/wikitext-103/wiki.test.tokens
  detokenize: false  # as in training
  max_seq_len: 128
  overlapping_eval: 128
