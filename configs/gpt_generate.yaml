# Samples from GPT-2 small. Name other weights with -o Model.pretrained=NAME_OR_PATH.
Model:
  module: GPTGenerationModule
  pretrained: openai-community/gpt2

Generation:
  top_k: 50
  top_p: 0.9
  max_dec_len: 64
