# Accuracy of GPT-2 small on LAMBADA. projects/gpt/README.md says where to get the data.
_base_: gpt_eval.yaml

Engine:
  save_load:
    output_dir: output/eval_lambada

Offline_Eval:
  eval_path: data/lambada_test.jsonl
  cloze_eval: true
  batch_size: 16
