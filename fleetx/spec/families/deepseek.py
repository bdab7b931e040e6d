"""DeepSeek-V3: latent attention, and a sigmoid router with groups and a selection bias."""

from typing import Any

from fleetx.common.errors import InputError
from fleetx.spec.block import MoeSpec
from fleetx.spec.families.family import Json, Setting, Spelling
from fleetx.spec.families.llama import EXPERT_SIZE, LLAMA
from fleetx.spec.families.llama_cpp import DENSE_FIRST, LlamaCpp
from fleetx.spec.families.spellings import dense_options, first_dense

ROUTER = MoeSpec(
    256,
    8,
    True,
    routed_scaling_factor=2.5,
    num_shared_experts=1,
    is_sigmoid=True,
    has_selection_bias=True,
)
ROUTER_KEYS = {
    "num_experts": "n_routed_experts",
    "top_k": "num_experts_per_tok",
    "num_shared_experts": "n_shared_experts",
    **{key: key for key in ("norm_topk_prob", "n_group", "topk_group", "routed_scaling_factor")},
}
LLAMA_CPP_EXPERTS = DENSE_FIRST | {"num_shared_experts": lambda x: x.moe.num_shared_experts or 1}
_LATENT = {"q_lora_rank": None, "kv_lora_rank": 512, "rope_interleave": True}
_LATENT |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_KEY_HEADS = "num_key_value_heads"


def _read_heads(config: Json, _: int) -> Json:
    if config.get(_KEY_HEADS) not in (None, config.get("num_attention_heads", 128)):
        raise InputError(f"{_KEY_HEADS} must be num_attention_heads in latent attention")
    return {}


def _llama_cpp_rank(spec: Any) -> int | None:
    """By their sizes it takes some models for ones that have plain queries."""
    is_lite = spec.num_layers in (26, 27) or (spec.num_layers, spec.vocab_size) == (48, 128256)
    return None if is_lite else spec.q_lora_rank


DEEPSEEK_V3 = LLAMA.derive(
    "DeepSeek-V3",
    "deepseek_v3",
    "DeepseekV3",
    shape=(129280, 7168, 61, 128, 2048, 4096),
    sizes=EXPERT_SIZE,
    options={
        **dense_options(3, "first_k_dense_replace"),
        **{key: Setting(key, x) for key, x in _LATENT.items()},
    },
    without=(_KEY_HEADS, "head_dim", "mlp_bias"),
    # DeepSeek's own code reads these, and transformers does not.
    fixed={"scoring_func": ["sigmoid"], "topk_method": ["noaux_tc"], "moe_layer_freq": [1]},
    assumed={_KEY_HEADS: 128, "q_lora_rank": 1536, "n_group": 8, "topk_group": 4},
    aliases={"num_local_experts": "n_routed_experts"},
    spellings=(
        first_dense(3, 18432),
        Spelling(_read_heads, lambda keys: {_KEY_HEADS: keys["num_attention_heads"]}),
    ),
    biases={"attention_bias": ("q_a_proj", "kv_a_proj", "out_proj")},
    moe=ROUTER,
    moe_keys=ROUTER_KEYS,
    stores_empty_shared=True,
    naming=LLAMA.naming.extended(
        {
            **{x: f"layers.{{}}.self_attn.{x}" for x in ("q_proj", "q_a_proj", "q_b_proj")},
            "q_a_norm": "layers.{}.self_attn.q_a_layernorm",
            "kv_a_proj": "layers.{}.self_attn.kv_a_proj_with_mqa",
            "kv_a_norm": "layers.{}.self_attn.kv_a_layernorm",
            "kv_b_proj": "layers.{}.self_attn.kv_b_proj",
        }
    ),
    other_types=("kimi_k2",),
    prediction_heads=r"layers\.{block}\.",
    llama_cpp=LlamaCpp(
        "deepseek2",
        takes=(*ROUTER_KEYS, *_LATENT),
        fixed={**LLAMA_CPP_EXPERTS, "q_lora_rank": _llama_cpp_rank},
        rotates_neighbours=True,
        cannot_adapt=("qkv_proj",),
    ),
)
