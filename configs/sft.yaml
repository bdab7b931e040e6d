# Supervised finetuning of any model with LoRA; sft_full trains all weights.
#   fleetx train -c sft --model NAME_OR_PATH --data chats.jsonl --output FOLDER
Global:
  global_batch_size: 8  # examples, which the data-parallel ranks share
  micro_batch_size: auto

Engine:
  num_train_epochs: 3
  mix_precision:
    enable: true  # where the device has bfloat16
    dtype: bfloat16
  save_load:
    output_dir: output/sft
    keep_last: 2

Model:
  objective: sft
  lora:
    rank: 16
    alpha: 32

Data:
  Train:
    dataset:
      hold_out: 0.05  # unless the folder has validation files
      pack: false  # a small set would make hardly a step; nothing is padded either way

Optimizer:
  weight_decay: 0
  beta2: 0.999
  grad_clip:
    clip_norm: 1.0
  lr:
    name: LinearDecayWithWarmup
    learning_rate: 2e-4
    warmup: 0.03
