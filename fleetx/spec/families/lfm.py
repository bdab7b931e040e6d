"""LFM2: a gated short convolution in place of most blocks' attention."""

import math

from fleetx.common.errors import InputError
from fleetx.spec.block import MoeSpec
from fleetx.spec.families.family import Json, Setting, Spelling
from fleetx.spec.families.llama import BIASES, EXPERT_SIZE, LLAMA, mlp_names
from fleetx.spec.families.llama_cpp import DENSE_FIRST, LlamaCpp
from fleetx.spec.families.spellings import (
    count,
    dense_options,
    first_dense,
    layer_types,
    listed_types,
    recurrent_layers,
)

_CONV, _ATTENDING = "conv", "full_attn_idxs"
_ADJUSTS, _SIZE = "block_auto_adjust_ff_dim", "block_ff_dim"
_MULTIPLIER, _UNIT = "block_ffn_dim_multiplier", "block_multiple_of"
_MLP, _DENSE = ("w1", "w3", "w2"), "num_dense_layers"


def _read_types(config: Json, layers: int) -> Json:
    if (listed := listed_types(config, layers, _CONV)) is not None:
        return {"conv_layers": listed}
    if (attending := config.get(_ATTENDING)) is None:
        return {"conv_layers": []}
    if type(attending) is not list or any(type(index) is not int for index in attending):
        raise InputError(f"{_ATTENDING} is {attending!r}, but should list the numbers of blocks")
    return {"conv_layers": [index for index in range(layers) if index not in attending]}


def _write_types(keys: Json) -> Json:
    kinds = layer_types(keys["conv_layers"], keys["num_layers"], _CONV)
    return {"layer_types": kinds, "conv_dim": keys["hidden_size"]}


def _read_size(config: Json, _: int) -> Json:
    """config.json may give the width of a plain MLP with as many weights."""
    if not config.get(_ADJUSTS, True):
        return {}
    size = 2 * count(config, "intermediate_size", 12288) // 3
    if (multiplier := config.get(_MULTIPLIER, 1.0)) is None:
        return {"ffn_hidden_size": size}
    if type(multiplier) not in (int, float) or not 0 < multiplier < 1 << 8:
        raise InputError(f"{_MULTIPLIER} is {multiplier!r}, which is not a valid value")
    unit = count(config, _UNIT, 256, 1)
    return {"ffn_hidden_size": unit * math.ceil(int(multiplier * size) / unit)}


def _write_size(keys: Json) -> Json:
    """Other readers need the keys that transformers has defaults for."""
    sizes = {"block_dim": keys["hidden_size"], _SIZE: keys["ffn_hidden_size"]}
    return sizes | {_ADJUSTS: False, _MULTIPLIER: 1.0, _UNIT: 256}


_TYPES = Spelling(_read_types, _write_types)

LFM2 = LLAMA.derive(
    "LFM2",
    "lfm2",
    "Lfm2",
    has_classifier=False,
    shape=(65536, 2560, 32, 32, 12288, 128000),
    options={
        "norm_epsilon": Setting("norm_eps", 1e-5),
        "conv_layers": Setting("layer_types", recurrent_layers(3)),
        "conv_kernel_size": Setting("conv_L_cache", 3),
        "conv_bias": Setting("conv_bias", False),
    },
    without=("activation", *BIASES),
    defaults={"rope_theta": 1e6, "tie_word_embeddings": True},
    constants={"activation": "silu", "use_qk_norm": True},
    # Liquid's own code reads these, and transformers does not.
    fixed={"block_use_swiglu": [True], "use_pos_enc": [True]},
    assumed={"num_key_value_heads": 8},
    aliases={_SIZE: "intermediate_size", "tie_embedding": "tie_word_embeddings"},
    spellings=(_TYPES, Spelling(_read_size, _write_size)),
    regularization={},
    naming=LLAMA.naming.extended(
        {
            "norm1": "layers.{}.operator_norm",
            "q_norm": "layers.{}.self_attn.q_layernorm",
            "k_norm": "layers.{}.self_attn.k_layernorm",
            "out_proj": "layers.{}.self_attn.out_proj",
            "in_proj": "layers.{}.conv.in_proj",
            "conv": "layers.{}.conv.conv",
            "short_conv.out_proj": "layers.{}.conv.out_proj",
            "norm2": "layers.{}.ffn_norm",
            **mlp_names("", "feed_forward", _MLP),
            "router": "layers.{}.feed_forward.gate",
            "selection_bias": "layers.{}.feed_forward.expert_bias",
            **mlp_names("experts.", "feed_forward.experts.{}", _MLP),
            "norm": "embedding_norm",
        },
        filters_have_inputs=True,
    ),
    llama_cpp=LlamaCpp("lfm2", layers={"norm": "token_embd_norm"}),
)

LFM2_MOE = LFM2.derive(
    "LFM2-MoE",
    "lfm2_moe",
    "Lfm2Moe",
    has_classifier=False,
    shape=(65536, 2048, 32, 32, 1792, 128000),
    sizes=EXPERT_SIZE,
    options=dense_options(2, _DENSE),
    fixed={"use_expert_bias": [True]},
    spellings=(_TYPES, first_dense(2, 7168, _DENSE)),
    moe=MoeSpec(32, 4, True, is_sigmoid=True, has_selection_bias=True),
    moe_keys={
        "top_k": "num_experts_per_tok",
        **{key: key for key in ("num_experts", "norm_topk_prob", "routed_scaling_factor")},
    },
    llama_cpp=LlamaCpp("lfm2moe", fixed=DENSE_FIRST, layers=LFM2.llama_cpp.layers),
)
