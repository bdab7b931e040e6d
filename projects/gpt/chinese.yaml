# GPT-2 small with the CPM tokenizer, which needs `pip install ".[paddlenlp]"`. The same file serves
# `train`, `generate` and `eval`.
_base_: gpt_124M

Engine:
  save_load:
    output_dir: output/chinese

Model:
  name: GPT-cn
  tokenizer:  # a folder with sentencepiece.model; if unset, PaddleNLP downloads gpt-cpm-large-cn

Data:
  Train:
    dataset:
      input_dir: data/chinese.jsonl

Offline_Eval:
  detokenize: false
