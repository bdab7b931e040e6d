# Finetunes all weights of Qwen3.5-0.8B's language model on one device.
#   fleetx train -c qwen3_5_0.8B_sft --data chats.jsonl
_base_: sft_full.yaml

Engine:
  save_load:
    output_dir: output/qwen3_5_0.8B_sft

Model:
  pretrained: Qwen/Qwen3.5-0.8B
  architecture: qwen3_5_text
