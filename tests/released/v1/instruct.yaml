# The run that wrote instruct/ at its second step. That release learnt the empty response too.
Global: {global_batch_size: 1, seed: 1}
Engine: {max_steps: 4, logging_freq: 1, save_load: {output_dir: out, save_steps: 2}}
Model: {pretrained: checkpoint}
Data: {Train: {dataset: {name: InstructionDataset, input_dir: lessons.jsonl, pack: false}}}
Optimizer: {lr: {name: Constant, learning_rate: 0.01}}
