# A classifier from distilgpt2, on a GLUE task. projects/gpt/README.md has the other tasks.
Global:
  global_batch_size: 32

Engine:
  num_train_epochs: 3
  logging_freq: 10
  mix_precision:
    enable: true  # on a GPU
  save_load:
    output_dir: output/finetune
    keep_last: 1

Model:
  module: GPTFinetuneModule
  pretrained: distilbert/distilgpt2
  lead_in: true
  hidden_dropout_prob: 0  # raise both if a long run overfits
  attention_probs_dropout_prob: 0

Data:
  Train:
    dataset:
      name: SST2
      input_dir: data/glue/SST-2
      max_seq_len: 128

Optimizer:
  weight_decay: 0
  beta2: 0.999
  grad_clip:
    clip_norm: 1.0
  lr:
    name: LinearDecayWithWarmup
    learning_rate: 1e-4
    warmup: 0.1
