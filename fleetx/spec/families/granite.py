"""Granite is Llama with four multipliers. Granite 4 has one MLP, with or without experts."""

from dataclasses import replace

from fleetx.common.errors import InputError
from fleetx.spec.block import MoeSpec
from fleetx.spec.families.family import Json, Setting, Spelling
from fleetx.spec.families.llama import LLAMA, mlp_names, with_experts
from fleetx.spec.families.spellings import FULL, count

_LAYERS = "input_linear", "input_linear", "output_linear"
_SHARED, _POSITIONS = "shared_intermediate_size", "position_embedding_type"


def _read(config: Json, layers: int) -> Json:
    kinds = config.get("layer_types")
    if not isinstance(kinds, list) or any(kind not in ("attention", FULL) for kind in kinds):
        raise InputError("layer_types has Mamba layers, and only attention is supported")
    keys: Json = {"nope_layers": [] if config.get(_POSITIONS) == "rope" else list(range(layers))}
    if not count(config, "num_local_experts", 8):
        keys |= {"moe_configs": None, "ffn_hidden_size": config[_SHARED]}
    return keys


def _write(keys: Json) -> Json:
    layers, nope = keys["num_layers"], keys["nope_layers"] or []
    if 0 < len(nope) < layers:
        raise InputError(f"{_POSITIONS} is for all blocks, so nope_layers must list all or none")
    theirs: Json = {"layer_types": ["attention"] * layers, _POSITIONS: "nope" if nope else "rope"}
    theirs |= {"mamba_n_heads": 1}  # it must divide the width, even unused
    dense = {"num_local_experts": 0, "num_experts_per_tok": 0, _SHARED: keys["ffn_hidden_size"]}
    return theirs if keys["moe_configs"] else theirs | dense


GRANITE = LLAMA.derive(
    "Granite",
    "granite",
    "Granite",
    has_classifier=False,
    options={
        "embedding_multiplier": Setting("embedding_multiplier", 1.0),
        "residual_multiplier": Setting("residual_multiplier", 1.0),
        "attention_multiplier": Setting("attention_multiplier"),
        "logits_scaling": Setting("logits_scaling", 1.0),
    },
    assumed={"attention_multiplier": 1.0},
    llama_cpp=replace(
        LLAMA.llama_cpp,
        architecture="granite",
        has_rope_switch=True,
        score_scale=lambda spec: spec.model_keys()["attention_multiplier"],
        numbers={
            "embedding_multiplier": "embedding_scale",
            "residual_multiplier": "residual_scale",
            "attention_multiplier": "attention.scale",
            "logits_scaling": "logit_scale",
        },
    ),
)

GRANITE_MOE = with_experts(GRANITE, MoeSpec(8, 2, True)).derive(
    "Granite MoE",
    "granitemoe",
    "GraniteMoe",
    has_classifier=False,
    without=("head_dim", "mlp_bias"),
    naming=LLAMA.naming.extended(
        {
            "router": "layers.{}.block_sparse_moe.router.layer",
            **mlp_names("experts.", "block_sparse_moe", _LAYERS),
            **mlp_names("shared.", "shared_mlp", _LAYERS),
            **mlp_names("", "shared_mlp", _LAYERS),
        },
        in_memory={"router": "layers.{}.block_sparse_moe.router"},
    ),
    llama_cpp=replace(GRANITE.llama_cpp, architecture="granitemoe"),
)

GRANITE4 = with_experts(
    GRANITE_MOE, MoeSpec(8, 2, True, num_shared_experts=1), shared_ffn_hidden_size=_SHARED
).derive(
    "Granite 4",
    "granitemoehybrid",
    "GraniteMoeHybrid",
    has_classifier=False,
    options={"nope_layers": Setting("nope_layers")},
    assumed={_SHARED: 1024},
    aliases={"layers_block_type": "layer_types"},
    spellings=(Spelling(_read, _write),),
    may_be_dense=True,
    llama_cpp=replace(
        GRANITE.llama_cpp,
        also_named=("granitemoe",),
        takes=("attention_bias", "shared_ffn_hidden_size"),
        fixed={"nope_layers": lambda spec: spec.nope_layers and tuple(range(spec.num_layers))},
    ),
)
