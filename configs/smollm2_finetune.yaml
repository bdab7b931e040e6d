# A classifier from SmolLM2-135M, on a GLUE task.
_base_: gpt_finetune.yaml

Engine:
  mix_precision:
    dtype: bfloat16
  save_load:
    output_dir: output/smollm2_finetune

Model:
  pretrained: HuggingFaceTB/SmolLM2-135M
