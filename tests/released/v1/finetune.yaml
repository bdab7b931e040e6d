# With Model.lora.rank=2 this wrote lora/. With Compress.Quantization it wrote quantized/, of which
# exported/ is the export. Each stopped at its second step.
Global: {global_batch_size: 2, seed: 1}
Engine: {max_steps: 4, logging_freq: 1, save_load: {output_dir: out}}
Model: {pretrained: checkpoint}
Data: {Train: {dataset: {name: TableDataset, input_dir: rows.csv}}}
Optimizer: {lr: {name: Constant, learning_rate: 0.01}}
