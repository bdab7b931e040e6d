# Instruction tuning of GPT-2 small. Name your JSON Lines with -o Data.Train.dataset.input_dir=FILE.
_base_: gpt_finetune.yaml

Global:
  global_batch_size: 8  # sequences, each full of examples
  micro_batch_size: 2

Engine:
  save_load:
    output_dir: output/instruct

Model:
  pretrained: openai-community/gpt2
  lead_in: null  # for classifiers only

Data:
  Train:
    dataset:
      _inherited_: false
      name: InstructionDataset
      split: [95, 5, 0]
      max_seq_len: 512

Generation:
  decode_strategy: greedy_search
  max_dec_len: 128
