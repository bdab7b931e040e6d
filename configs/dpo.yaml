# DPO of any model with LoRA; dpo_full trains all weights. The model may be an sft run.
#   fleetx train -c dpo --model NAME_OR_PATH --data pairs.jsonl --output FOLDER
_base_: sft.yaml

Engine:
  save_load:
    output_dir: output/dpo

Model:
  objective: dpo
  dpo:
    beta: 0.1

Optimizer:
  lr:
    learning_rate: 1e-5
