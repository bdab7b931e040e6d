"""GPT-2: LayerNorm, learned positions, a GELU MLP, and biases everywhere."""

from fleetx.common.errors import InputError
from fleetx.spec.families.family import Family, Json, Setting, Spelling
from fleetx.spec.families.llama_cpp import LlamaCpp
from fleetx.spec.families.naming import Naming


def _write_heads(keys: Json) -> Json:
    """PaddleFleetX's pruning removes heads and keeps the width, which config.json cannot say."""
    heads, size, width = keys["num_attention_heads"], keys["head_dim"], keys["hidden_size"]
    if size:
        raise InputError(
            f"transformers has no GPT-2 whose {heads} heads of {size} do not make up its width "
            f"of {width}"
        )
    return {"head_dim": ...}


GPT2 = Family(
    title="GPT-2",
    model_type="gpt2",
    language_model_class="GPT2LMHeadModel",
    classifier_class="GPT2ForSequenceClassification",
    sizes={
        "vocab_size": Setting("vocab_size", 50257),
        "hidden_size": Setting("n_embd", 768),
        "num_layers": Setting("n_layer", 12),
        "num_attention_heads": Setting("n_head", 12),
        "ffn_hidden_size": Setting("n_inner", None),
        "max_position_embeddings": Setting("n_positions", 1024),
    },
    options={
        "head_dim": Setting("head_dim"),
        "activation": Setting("activation_function", "gelu_new"),
        "norm_epsilon": Setting("layer_norm_epsilon", 1e-5),
        "tie_word_embeddings": Setting("tie_word_embeddings", True),
    },
    spellings=(Spelling(lambda *_: {"head_dim": None}, _write_heads),),
    fixed={
        "scale_attn_weights": [True],
        "scale_attn_by_inverse_layer_idx": [False],
        "add_cross_attention": [False],
    },
    naming=Naming(
        {
            "words": "wte",
            "positions": "wpe",
            "norm1": "h.{}.ln_1",
            "qkv_proj": ("h.{}.attn.c_attn",) * 3,
            "out_proj": "h.{}.attn.c_proj",
            "norm2": "h.{}.ln_2",
            "linear1": "h.{}.mlp.c_fc",
            "linear2": "h.{}.mlp.c_proj",
            "norm": "ln_f",
        },
        transposed=("score",),
        prefix="transformer.",
        ignored=r"h\.\d+\.attn\.(masked_)?bias",
    ),
    llama_cpp=LlamaCpp(
        "gpt2",
        layers={
            "positions": "position_embd",
            "qkv_proj": ("blk.{}.attn_qkv",) * 3,
            "linear1": "blk.{}.ffn_up",
        },
    ),
    biased=("qkv_proj", "out_proj", "linear1", "linear2"),
    dropout=0.1,
    regularization={
        "hidden_dropout_prob": Setting("resid_pdrop", 0.1),
        "embedding_dropout_prob": Setting("embd_pdrop", 0.1),
        "attention_probs_dropout_prob": Setting("attn_pdrop", 0.1),
    },
    aliases={
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
)
