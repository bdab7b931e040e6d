# Finetunes Qwen3.5-35B-A3B's language model with LoRA on 8 GPUs, which divide its experts.
# Name your chats with --data.
_base_: sft.yaml

Global:
  global_batch_size: 32

Engine:
  save_load:
    output_dir: output/qwen3_5_35B_A3B_sft

Model:
  pretrained: Qwen/Qwen3.5-35B-A3B
  architecture: qwen3_5_moe_text

Distributed:
  dp_degree: 8
  ep_degree: 8
