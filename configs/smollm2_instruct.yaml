# Instruction tuning of SmolLM2-135M with LoRA. Name your JSON Lines with
# -o Data.Train.dataset.input_dir=FILE. With -o Model.lora= all weights are trained.
_base_: gpt_instruct.yaml

Engine:
  mix_precision:
    dtype: bfloat16
  save_load:
    output_dir: output/smollm2_instruct

Model:
  pretrained: HuggingFaceTB/SmolLM2-135M
  lora:
    rank: 16
    alpha: 32

Optimizer:
  lr:
    learning_rate: 3e-4
