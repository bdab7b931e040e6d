# Reinforcement learning of any model with LoRA; grpo_full trains all weights.
#   fleetx train -c grpo --model NAME_OR_PATH --data prompts.jsonl --output FOLDER
_base_: sft.yaml

Global:
  global_batch_size: 8  # prompts, each with a group of completions

Engine:
  num_train_epochs: 1
  logging_freq: 1
  save_load:
    output_dir: output/grpo
    save_steps: 20

Model:
  objective: grpo
  grpo:
    rewards: [exact_match]  # or your own, as file.function
    num_generations: 8

Generation:
  temperature: 1.0
  max_dec_len: 512

Optimizer:
  lr:
    learning_rate: 2e-5
