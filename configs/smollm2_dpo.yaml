# DPO of SmolLM2-135M-Instruct with LoRA. Name your pairs with -o Data.Train.dataset.input_dir=FILE.
# To train all weights, pass -o Model.lora= and a learning rate of about 1e-6.
_base_: smollm2_chat.yaml

Global:
  global_batch_size: 8  # pairs

Engine:
  num_train_epochs: 1
  save_load:
    output_dir: output/smollm2_dpo

Model:
  dpo:
    beta: 0.1

Data:
  Train:
    dataset:
      name: PreferenceDataset

Optimizer:
  lr:
    learning_rate: 5e-5
