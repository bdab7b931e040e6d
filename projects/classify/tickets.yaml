# A classifier for support tickets, from distilgpt2.
_base_: gpt_finetune

Global:
  global_batch_size: 8

Engine:
  num_train_epochs: 10
  logging_freq: 12
  early_stopping: {patience: 3}
  save_load: {output_dir: output/tickets}

Data:
  Train:
    dataset:
      name: TableDataset
      input_dir: projects/classify/tickets.csv
      text_field: message
      label_field: team
      split: [80, 20, 0]
