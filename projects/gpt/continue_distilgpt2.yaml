# Ten steps from distilgpt2's weights, which the tests compare with PyTorch. For real use, name
# your text and raise max_steps, max_seq_len and the dropout, and let the samples be shuffled.
Global: {global_batch_size: 4, micro_batch_size: 2}
Engine:
  max_steps: 10
  logging_freq: 1
  save_load: {output_dir: output/distilgpt2}
Model:
  pretrained: distilbert/distilgpt2
  hidden_dropout_prob: 0
  attention_probs_dropout_prob: 0
Data:
  Train:
    dataset: {input_dir: data/tinyshakespeare.txt, max_seq_len: 64, shuffle: false}
Optimizer:
  weight_decay: 0.1
  grad_clip: {clip_norm: 1.0}
  lr: {name: Constant, learning_rate: 1e-4}
