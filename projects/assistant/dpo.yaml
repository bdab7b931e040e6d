# The second step of README.md.
_base_: smollm2_dpo

Engine:
  num_train_epochs: 3
  logging_freq: 3
  sample_prompts: ["How do I learn the piano?"]
  save_load:
    output_dir: output/assistant_dpo
    save_epoch: -1

Model:
  pretrained: output/assistant_chat

Data:
  Train:
    dataset:
      input_dir: projects/assistant/preferences.jsonl
      split: null
      max_seq_len: 256

Optimizer:
  lr:
    learning_rate: 2e-4
