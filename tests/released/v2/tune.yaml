# With the overrides of the tests, it wrote sft/, lora/ and dpo/ at their second step.
Global: {global_batch_size: 2, seed: 1}
Engine: {max_steps: 4, logging_freq: 1, save_load: {output_dir: out}}
Model: {pretrained: base}
Data: {Train: {dataset: {name: InstructionDataset, input_dir: chats.jsonl, pack: false}}}
Optimizer: {name: SGD, lr: {name: Constant, learning_rate: 0.1}}
