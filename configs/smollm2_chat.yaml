# SmolLM2-135M-Instruct, tuned on chats with LoRA. Name yours with
# -o Data.Train.dataset.input_dir=FILE. With -o Model.lora= all weights are trained.
_base_: smollm2_instruct.yaml

Global:
  global_batch_size: 2  # sequences, each full of chats

Engine:
  save_load:
    output_dir: output/smollm2_chat

Model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct

Data:
  Train:
    dataset:
      max_seq_len: 1024
