# Perplexity of GPT-2 small on WikiText. projects/gpt/README.md says where to get the data.
Engine:
  save_load:
    output_dir: output/eval

Model:
  module: GPTEvalModule
  pretrained: openai-community/gpt2

Offline_Eval:
  eval_path: data/wikitext-103/wiki.test.tokens
  batch_size: 2
