# Finetunes all weights of ERNIE-4.5-0.3B on one device.
#   fleetx train -c ernie4_5_0.3B_sft --data chats.jsonl
_base_: sft_full.yaml

Engine:
  save_load:
    output_dir: output/ernie4_5_0.3B_sft

Model:
  pretrained: baidu/ERNIE-4.5-0.3B-PT
  architecture: ernie4_5
