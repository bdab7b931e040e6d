"""Llama: RMSNorm, rotary positions, SwiGLU and grouped-query attention."""

from dataclasses import replace

from fleetx.spec.block import MoeSpec
from fleetx.spec.families.family import Family, LlamaCpp, Naming, Setting

# The families that derive from Llama have these too.
LLAMA_OPTIONS = {
    "num_key_value_heads": Setting("num_key_value_heads", None),
    "head_dim": Setting("head_dim", None),
    "activation": Setting("hidden_act", "silu"),
    "norm_epsilon": Setting("rms_norm_eps", 1e-6),
    "tie_word_embeddings": Setting("tie_word_embeddings", False),
    "rope_theta": Setting("rope_theta", 1e4),
    "rope_scaling": Setting("rope_scaling", None),
}
GGUF_LAYERS: dict[str, str | tuple[str, ...]] = {
    "words": "token_embd",
    "norm1": "blk.{}.attn_norm",
    "qkv_proj": ("blk.{}.attn_q", "blk.{}.attn_k", "blk.{}.attn_v"),
    "q_norm": "blk.{}.attn_q_norm",
    "k_norm": "blk.{}.attn_k_norm",
    "out_proj": "blk.{}.attn_output",
    "norm2": "blk.{}.ffn_norm",
    "linear1": ("blk.{}.ffn_gate", "blk.{}.ffn_up"),
    "linear2": "blk.{}.ffn_down",
    "router": "blk.{}.ffn_gate_inp",
    "experts.linear1": ("blk.{}.ffn_gate_exps", "blk.{}.ffn_up_exps"),
    "experts.linear2": "blk.{}.ffn_down_exps",
    "norm": "output_norm",
    "lm_head": "output",
}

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
        **LLAMA_OPTIONS,
        "attention_bias": Setting("attention_bias", False),
        "mlp_bias": Setting("mlp_bias", False),
    },
    fixed={},
    naming=Naming(
        {
            "words": "embed_tokens",
            "norm1": "layers.{}.input_layernorm",
            "qkv_proj": tuple(f"layers.{{}}.self_attn.{kind}_proj" for kind in "qkv"),
            "q_norm": "layers.{}.self_attn.q_norm",
            "k_norm": "layers.{}.self_attn.k_norm",
            "out_proj": "layers.{}.self_attn.o_proj",
            "norm2": "layers.{}.post_attention_layernorm",
            "linear1": ("layers.{}.mlp.gate_proj", "layers.{}.mlp.up_proj"),
            "linear2": "layers.{}.mlp.down_proj",
            "norm": "norm",
        },
        transposed=("qkv_proj", "out_proj", "linear1", "linear2", "router", "score"),
        prefix="model.",
        ignored=r".*rotary_emb\.inv_freq",
    ),
    llama_cpp=LlamaCpp("llama", GGUF_LAYERS, rotates_neighbours=True),
    rms_norm=True,
    gated_mlp=True,
    regularization={"attention_probs_dropout_prob": Setting("attention_dropout", 0.0)},
)


def with_experts(dense: Family, module: str, *layers: str) -> Family:
    """In `module`, `layers` are the router, and an expert's gate, up and down projections."""
    router, gate, up, down = (f"layers.{{}}.{module}.{name}" for name in layers)
    names = {**dense.naming.layers, "router": router, "experts.linear1": (gate, up)}
    return replace(
        dense,
        naming=replace(dense.naming, layers=names | {"experts.linear2": down}),
        regularization={
            **dense.regularization,
            "router_aux_loss_coef": Setting("router_aux_loss_coef", 0.001),
            "output_router_logits": Setting("output_router_logits", False),
        },
        moe=MoeSpec(8, 2, True),
        moe_keys={"num_experts": "num_local_experts", "top_k": "num_experts_per_tok"},
    )
