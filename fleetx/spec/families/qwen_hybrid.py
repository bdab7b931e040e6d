"""Qwen3-Next, 3.5 and 3.6: the gated delta rule in three blocks of four, and gated attention.

Their MoEs have Qwen2-MoE's gated shared expert. Qwen3.6 has the architecture of 3.5.
"""

from dataclasses import replace

from fleetx.spec.block import MoeSpec
from fleetx.spec.families.family import Json, Setting, Spelling
from fleetx.spec.families.llama import EXPERT_SIZE, with_experts
from fleetx.spec.families.llama_cpp import NORM_AFTER_ATTENTION, LlamaCpp
from fleetx.spec.families.naming import Multimodal
from fleetx.spec.families.qwen import QWEN2_MOE, QWEN3, sparse_steps
from fleetx.spec.families.spellings import (
    FULL,
    between,
    count,
    dense_options,
    layer_types,
    listed_types,
    recurrent_layers,
)

_LINEAR, _INTERVAL = "linear_attention", "full_attention_interval"
_SIZES = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
_MIXER = "layers.{}.linear_attn"
_VISION, _HEADS = {"visual": "the vision tower"}, r"mtp\."
_EXPERTS = {
    "num_experts": "num_experts",
    "shared_ffn_hidden_size": "shared_expert_intermediate_size",
}


def _read_types(config: Json, layers: int) -> Json:
    if (listed := listed_types(config, layers, _LINEAR)) is None:
        listed = between(count(config, _INTERVAL, 4, 1), layers)
    return {"linear_attention_layers": listed}


def _write_types(keys: Json) -> Json:
    """Some readers know only the interval."""
    listed, layers = keys["linear_attention_layers"], keys["num_layers"]
    kinds = layer_types(listed, layers, _LINEAR)
    interval = kinds.index(FULL) + 1 if FULL in kinds else layers + 1
    is_regular = listed == between(interval, layers)
    return {"layer_types": kinds, _INTERVAL: interval if is_regular else ...}


def _write_rope(keys: Json) -> Json:
    """Qwen3.5 came after transformers 4, so its readers know only this spelling."""
    moved = "rope_theta", "rope_scaling", "partial_rotary_factor"
    plain = {"rope_type": "default"} | {key: keys[key] for key in moved[::2]}
    return {"rope_parameters": plain | (keys["rope_scaling"] or {})} | dict.fromkeys(moved, ...)


_TYPES = Spelling(_read_types, _write_types)
_LLAMA_CPP = LlamaCpp(
    "qwen35",
    takes=("head_dim", "partial_rotary_factor", "shared_ffn_hidden_size"),
    fixed={"linear_value_head_dim": lambda spec: spec.linear_key_head_dim},
    layers=NORM_AFTER_ATTENTION,
    has_rope_sections=True,
    tiles_value_heads=True,
)
_LLAMA_CPP_NEXT = LlamaCpp(
    "qwen3next",
    _LLAMA_CPP.takes,
    _LLAMA_CPP.fixed,
    layers={**NORM_AFTER_ATTENTION, "ba_proj": "blk.{}.ssm_ba"},
)
_IN_OLDER_FILES = {**_LLAMA_CPP_NEXT.layers, "qkvz_proj": "blk.{}.ssm_in"}

QWEN3_5 = QWEN3.derive(
    "Qwen3.5",
    "qwen3_5_text",
    "Qwen3_5",
    shape=(248320, 4096, 32, 16, 12288, 32768),
    options={
        "partial_rotary_factor": Setting("partial_rotary_factor", 0.25),
        "linear_attention_layers": Setting("layer_types", recurrent_layers(4)),
        **{key: Setting(key, size) for key, size in _SIZES.items()},
    },
    without=("activation", "sliding_window", "full_attention_layers"),
    defaults={"head_dim": 256},
    constants={"activation": "silu"},
    fixed={
        "hidden_act": ["silu", "swish"],  # it also follows the convolution
        # Qwen's own code reads these, and transformers does not.
        "attn_output_gate": [True],
        "output_gate_type": [None, "silu", "swish"],
    },
    assumed={"num_key_value_heads": 4},
    spellings=(_TYPES, Spelling(lambda *_: {}, _write_rope)),
    gates_attention=True,
    naming=QWEN2_MOE.naming.extended(
        {
            "qkvz_proj": (*[f"{_MIXER}.in_proj_qkv"] * 3, f"{_MIXER}.in_proj_z"),
            "ba_proj": (f"{_MIXER}.in_proj_b", f"{_MIXER}.in_proj_a"),
            "conv": (f"{_MIXER}.conv1d",) * 3,
            "A_log": f"{_MIXER}.A_log",
            "dt_bias": f"{_MIXER}.dt_bias",
            "gated_norm": f"{_MIXER}.norm",
            "linear_attn.out_proj": f"{_MIXER}.out_proj",
        },
        norm_offset=1.0,
        plain_norms=("gated_norm",),
        filters_have_inputs=True,
        exact=("A_log", "gated_norm"),
        stacks_experts=True,
    ),
    multimodal=Multimodal("qwen3_5", _VISION),
    prediction_heads=_HEADS,
    heads_key="mtp_num_hidden_layers",
    llama_cpp=_LLAMA_CPP,
    classifier_class="Qwen3_5TextForSequenceClassification",
)

QWEN3_5_MOE = with_experts(
    QWEN3_5, MoeSpec(256, 8, True, num_shared_experts=1, gates_shared=True), **_EXPERTS
).derive(
    "Qwen3.5-MoE",
    "qwen3_5_moe_text",
    "Qwen3_5Moe",
    has_classifier=False,
    shape=(248320, 2048, 40, 16, 512, 32768),
    sizes=EXPERT_SIZE,
    assumed={"num_key_value_heads": 2, "shared_expert_intermediate_size": 512},
    multimodal=Multimodal("qwen3_5_moe", _VISION),
    prediction_heads=_HEADS,
    llama_cpp=replace(_LLAMA_CPP, architecture="qwen35moe"),
)

QWEN3_NEXT = with_experts(
    QWEN3_5_MOE,
    MoeSpec(512, 10, True, num_shared_experts=1, gates_shared=True),
    **_EXPERTS,
    norm_topk_prob="norm_topk_prob",
).derive(
    "Qwen3-Next",
    "qwen3_next",
    "Qwen3Next",
    shape=(151936, 2048, 48, 16, 512, 32768),
    options=dense_options(),
    spellings=(_TYPES, sparse_steps(5632)),
    naming=QWEN3_5.naming.extended(
        {"qkvz_proj": f"{_MIXER}.in_proj_qkvz", "ba_proj": f"{_MIXER}.in_proj_ba"},
        exact=(),
        stacks_experts=False,
    ),
    prediction_heads=_HEADS,
    heads_key="num_nextn_predict_layers",
    llama_cpp=replace(_LLAMA_CPP_NEXT, otherwise=replace(_LLAMA_CPP_NEXT, layers=_IN_OLDER_FILES)),
)
