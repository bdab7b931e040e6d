# The first step of README.md. So few chats take many epochs, and leave none to validate on.
_base_: smollm2_chat

Engine:
  num_train_epochs: 12
  eval_freq: 4
  sample_prompts: ["How can I continue my run?"]
  save_load:
    output_dir: output/assistant_chat
    save_epoch: -1

Data:
  Train:
    dataset:
      input_dir: projects/assistant/chats.jsonl
      split: null
      max_seq_len: 256

Optimizer:
  lr:
    learning_rate: 1e-3
