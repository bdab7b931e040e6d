# A classifier from any model with LoRA; classify_full trains all weights. Labels with fractions
# make it a regression.
#   fleetx train -c classify --model NAME_OR_PATH --data rows.csv --output FOLDER
_base_: sft.yaml

Engine:
  save_load:
    output_dir: output/classify

Model:
  objective: classify
  lead_in: true

Data:
  Train:
    dataset:
      text_field: text
      label_field: label

Optimizer:
  lr:
    warmup: 0.1
