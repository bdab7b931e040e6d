# A classifier from your own CSV, TSV or JSON Lines. Fractions among the labels make it a regression.
_base_: gpt_finetune

Engine:
  save_load:
    output_dir: output/classify

Data:
  Train:
    dataset:
      _inherited_: false
      name: TableDataset
      input_dir: data/reviews.csv
      text_field: text
      label_field: label
      split: [80, 10, 10]
      max_seq_len: 128
