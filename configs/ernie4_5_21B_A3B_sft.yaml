# Finetunes ERNIE-4.5-21B-A3B with LoRA on 8 GPUs, which divide its experts.
# Name your chats with --data.
_base_: sft.yaml

Global:
  global_batch_size: 32

Engine:
  save_load:
    output_dir: output/ernie4_5_21B_A3B_sft

Model:
  pretrained: baidu/ERNIE-4.5-21B-A3B-PT
  architecture: ernie4_5_moe

Distributed:
  dp_degree: 8
  ep_degree: 8
