"""GPT-2."""

from fleetx.spec.families.family import Family

GPT2 = Family(
    title="GPT-2",
    model_type="gpt2",
    language_model_class="GPT2LMHeadModel",
    classifier_class="GPT2ForSequenceClassification",
    sizes={
        "vocab_size": ("vocab_size", 50257),
        "hidden_size": ("n_embd", 768),
        "num_layers": ("n_layer", 12),
        "num_attention_heads": ("n_head", 12),
        "ffn_hidden_size": ("n_inner", None),
        "max_position_embeddings": ("n_positions", 1024),
    },
    fixed={
        "activation_function": ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"],
        "layer_norm_epsilon": [1e-5],
        "scale_attn_weights": [True],
        "scale_attn_by_inverse_layer_idx": [False],
        "add_cross_attention": [False],
        "tie_word_embeddings": [True],
    },
    prefix="transformer.",
    layers={
        "words": "wte",
        "positions": "wpe",
        "norm1": "h.{}.ln_1",
        "qkv_proj": "h.{}.attn.c_attn",
        "out_proj": "h.{}.attn.c_proj",
        "norm2": "h.{}.ln_2",
        "linear1": "h.{}.mlp.c_fc",
        "linear2": "h.{}.mlp.c_proj",
        "norm": "ln_f",
    },
    ignored=r"h\.\d+\.attn\.(masked_)?bias",
)
