# Teaches SmolLM2-135M-Instruct to pick the order number out of a message. See README.md.
_base_: grpo

Global:
  global_batch_size: 4  # prompts

Engine:
  max_steps: 24
  eval_freq: 12
  save_load:
    output_dir: output/orders

Model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  grpo:
    rewards: [exact_match, projects.rl.rewards.similarity]
  metric:
    eval:
      name: ExactMatch

Data:
  Train:
    dataset:
      input_dir: ./output/orders-data

Generation:
  max_dec_len: 12
  batch_size: 32

Optimizer:
  lr:
    learning_rate: 3e-4
    warmup: 0
