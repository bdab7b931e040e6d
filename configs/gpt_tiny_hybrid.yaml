# gpt_tiny's run on four ranks of a laptop:
#   python -m paddle.distributed.launch --log_dir "$(mktemp -d)" --host 127.0.0.1 \
#       --nproc_per_node 4 tools/train.py -c configs/gpt_tiny_hybrid.yaml
_base_: gpt_tiny.yaml

Global:
  micro_batch_size: 3

Engine:
  save_load:
    output_dir: output/gpt_tiny_hybrid

Model:
  sequence_parallel: true

Distributed:
  mp_degree: 2
  pp_degree: 2
