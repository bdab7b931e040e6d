Global:
  device: auto
  seed: 1
  global_batch_size: 2
  local_batch_size: 2
  micro_batch_size: 2
Engine:
  run_mode: step
  max_steps: 2
  num_train_epochs: 1.0
  accumulate_steps: 1
  logging_freq: 1
  eval_freq: 500
  eval_iters: 10
  test_iters: 100
  max_skipped_steps: 20
  mix_precision:
    enable: false
    dtype: float16
    level: O2
    scale_loss: 32768.0
    custom_black_list: []
    custom_white_list: []
    use_pure_fp16: false
    use_fp16_guard: false
  save_load:
    output_dir: out
    save_steps: 2
    save_epoch: 1
    keep_last: 3
    background: true
  swanlab:
    enable: false
    mode: offline
    project: fleetx
Model:
  module: GPTModule
  name: GPT
  tokenizer: bytes
  vocab_size: 257
  vocab_size_divisible_unit: 128
  hidden_size: 4
  num_layers: 1
  num_attention_heads: 2
  ffn_hidden_size: 16
  max_position_embeddings: 8
  initializer_range: 0.5
  hidden_dropout_prob: 0.1
  attention_probs_dropout_prob: 0.1
  fuse_attn_qkv: true
  use_flash_attn: true
  use_recompute: false
  recompute_granularity: full
  no_recompute_layers: []
  sequence_parallel: false
  virtual_pp_degree: 1
  fused_linear: false
  fused_softmax_with_triangular: false
  scale_qk_by_layer_num: false
  use_memory_attn: false
Data:
  Train:
    dataset:
      name: GPTDataset
      input_dir:
      - path: tokens
        weight: 1.0
      shuffle: true
      text_field: text
      label_field: label
      prompt_field: prompt
      response_field: response
      pack: true
    sampler:
      name: GPTBatchSampler
      shuffle: true
      drop_last: false
    loader:
      num_workers: 1
      return_list: false
Optimizer:
  name: FusedAdamW
  weight_decay: 0.01
  beta1: 0.9
  beta2: 0.95
  epsilon: 1.0e-08
  momentum: 0.0
  multi_precision: true
  tensor_fusion: false
  lr:
    name: Constant
    learning_rate: 0.1
    use_increments: false
Distributed:
  dp_degree: 1
  mp_degree: 2
  pp_degree: 1
  sep_degree: 1
  start_timeout: 120.0
  fuse_sequence_parallel_allreduce: false
  sharding:
    sharding_degree: 1
    sharding_stage: 1
    sharding_offload: false
    reduce_overlap: false
    broadcast_overlap: false
    comm_overlap: false
Generation:
  decode_strategy: sampling
  temperature: 1.0
  top_k: 0
  top_p: 1.0
  repetition_penalty: 1.0
  min_dec_len: 0
  max_dec_len: 20
  num_return_sequences: 1
  length_penalty: 1.0
  batch_size: 8
  use_topp_sampling: false
  inference: false
Offline_Eval:
  cloze_eval: false
  detokenize: true
  batch_size: 8
  logging_freq: 50
Compress:
  Quantization:
    weight_bits: 8
    activation_bits: 8
    weight_quantize_type: channel_wise_abs_max
    activation_quantize_type: moving_average_abs_max
    pact_alpha: 20.0
    quantizable_layer_type:
    - Linear
    freeze_embedding: false
    skip_tensor_map: {}
    onnx_format: true
Inference:
  mp_degree: 1
Profiler:
  enable: false
  scheduler:
  - 1
  - 5
  profiler_log: profiler_log
  detailed: false
