"""Llama: RMSNorm, rotary positions, SwiGLU and grouped-query attention."""

from dataclasses import replace

from fleetx.spec.block import MoeSpec
from fleetx.spec.families.family import Family, Setting
from fleetx.spec.families.llama_cpp import LlamaCpp
from fleetx.spec.families.naming import MATRICES, Layers, Naming

PROJECTIONS = "gate_proj", "up_proj", "down_proj"
BIASES = "attention_bias", "mlp_bias"


def mlp_names(key: str, module: str, layers: tuple[str, ...] = PROJECTIONS) -> Layers:
    """`key` starts our names. In a block's `module`, `layers` are the gate, up and down."""
    gate, up, down = (f"layers.{{}}.{module}.{name}" for name in layers)
    return {f"{key}linear1": (gate, up), f"{key}linear2": down}


LLAMA = Family(
    title="Llama",
    model_type="llama",
    language_model_class="LlamaForCausalLM",
    classifier_class="LlamaForSequenceClassification",
    sizes={
        "vocab_size": Setting("vocab_size", 32000),
        "hidden_size": Setting("hidden_size", 4096),
        "num_layers": Setting("num_hidden_layers", 32),
        "num_attention_heads": Setting("num_attention_heads", 32),
        "ffn_hidden_size": Setting("intermediate_size", 11008),
        "max_position_embeddings": Setting("max_position_embeddings", 2048),
    },
    options={
        "num_key_value_heads": Setting("num_key_value_heads"),
        "head_dim": Setting("head_dim"),
        "activation": Setting("hidden_act", "silu"),
        "norm_epsilon": Setting("rms_norm_eps", 1e-6),
        "tie_word_embeddings": Setting("tie_word_embeddings", False),
        "rope_theta": Setting("rope_theta", 1e4),
        "rope_scaling": Setting("rope_scaling"),
        "attention_bias": Setting("attention_bias", False),
        "mlp_bias": Setting("mlp_bias", False),
    },
    naming=Naming(
        {
            "words": "embed_tokens",
            "norm1": "layers.{}.input_layernorm",
            "qkv_proj": tuple(f"layers.{{}}.self_attn.{kind}_proj" for kind in "qkv"),
            "q_norm": "layers.{}.self_attn.q_norm",
            "k_norm": "layers.{}.self_attn.k_norm",
            "out_proj": "layers.{}.self_attn.o_proj",
            "norm2": "layers.{}.post_attention_layernorm",
            **mlp_names("", "mlp"),
            "router": "layers.{}.mlp.gate",
            **mlp_names("experts.", "mlp.experts.{}"),
            **mlp_names("shared.", "mlp.shared_experts"),
            "selection_bias": "layers.{}.mlp.gate.e_score_correction_bias",
            "norm": "norm",
        },
        transposed=(*MATRICES, "score"),
        prefix="model.",
        ignored=r".*rotary_emb\.inv_freq",
    ),
    llama_cpp=LlamaCpp(
        "llama",
        takes=("head_dim", *BIASES, "use_bias"),
        rotates_neighbours=True,
        has_rope_table=True,
        has_longrope=True,
    ),
    heads_divide_width=True,
    rms_norm=True,
    gated_mlp=True,
    biases={"attention_bias": ("qkv_proj", "out_proj"), "mlp_bias": ("linear1", "linear2")},
    regularization={"attention_probs_dropout_prob": Setting("attention_dropout", 0.0)},
)
EXPERT_SIZE = {"ffn_hidden_size": Setting("moe_intermediate_size")}


def with_experts(dense: Family, moe: MoeSpec, **keys: str) -> Family:
    """`keys` are config.json's for the fields of `moe` that may vary."""
    return replace(
        dense,
        regularization={
            **dense.regularization,
            "router_aux_loss_coef": Setting("router_aux_loss_coef", 0.001),
            "output_router_logits": Setting("output_router_logits", False),
        },
        moe=moe,
        moe_keys={"num_experts": "num_local_experts", "top_k": "num_experts_per_tok", **keys},
    )
