"""Gemma 4: Gemma 3's block with wider global heads, per-layer embeddings and a logit cap.

Its last blocks may reuse earlier keys and values, and experts may stand beside its MLP.
"""

from fleetx.common.errors import InputError
from fleetx.spec.block import MoeSpec
from fleetx.spec.families.family import Json, Setting, Spelling
from fleetx.spec.families.gemma import GEMMA3
from fleetx.spec.families.llama import LLAMA, mlp_names, with_experts
from fleetx.spec.families.llama_cpp import GGUF_LAYERS, LlamaCpp
from fleetx.spec.families.naming import Multimodal
from fleetx.spec.families.spellings import FULL, count, every, windows

_PERIOD = 6
_LISTED = windows(lambda _, index: (index + 1) % _PERIOD > 0)
_INPUT_SIZE, _INPUT_ROWS = "hidden_size_per_layer_input", "vocab_size_per_layer_input"
_GLOBAL = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
_EXPERT_SIZES = "num_experts", "top_k_experts", "moe_intermediate_size"
_TOWERS = dict.fromkeys(("vision_tower", "vision_embedder", "embed_vision"), "the vision tower")
_TOWERS |= dict.fromkeys(("audio_tower", "embed_audio"), "the audio tower")


def _read_layers(config: Json, layers: int) -> Json:
    """transformers takes the last block's window away, whatever the file says."""
    keys = _LISTED.read(config, layers)
    full = sorted({*keys["full_attention_layers"], layers - 1}) if keys["sliding_window"] else None
    return keys | {"full_attention_layers": full} | _global_heads(config, full, layers)


def _global_heads(config: Json, full: list[int] | None, layers: int) -> Json:
    """Published files have two keys for them, and transformers now writes `per_layer_config`."""
    if "per_layer_config" not in config:
        return {} if config.get("attention_k_eq_v") else {"num_global_key_value_heads": None}
    by_block = config["per_layer_config"]
    if not isinstance(by_block, dict) or not all(isinstance(x, dict) for x in by_block.values()):
        raise InputError("per_layer_config should have an object for each of some blocks")
    usual = {key: config[key] for key in _GLOBAL}
    unread = {str(index).lstrip("0") or "0": usual | own for index, own in by_block.items()}
    own, *others = (unread.pop(str(index), usual) for index in full or range(layers))
    is_alike = all(x == own for x in others) and all(x == usual for x in unread.values())
    if not is_alike or own.keys() != usual.keys():
        raise InputError(
            "per_layer_config may only give one head_dim and num_key_value_heads to all blocks "
            f"of the type {FULL}"
        )
    heads = own["num_key_value_heads"]
    return {
        "global_head_dim": own["head_dim"],
        "num_global_key_value_heads": None if heads == usual["num_key_value_heads"] else heads,
    }


def _write_layers(keys: Json) -> Json:
    kinds = (theirs := _LISTED.write(keys))["layer_types"]
    if kinds[-1] != FULL:
        raise InputError(f"the last block has no window, so the list must have {len(kinds) - 1}")
    if keys["attention_k_eq_v"] or not keys["num_global_key_value_heads"]:
        return theirs
    # Only beside attention_k_eq_v does transformers read num_global_key_value_heads.
    own = {key: keys[ours] for key, ours in _GLOBAL.items()}
    full = (str(index) for index, kind in enumerate(kinds) if kind == FULL)
    return theirs | {"per_layer_config": dict.fromkeys(full, own)}


def _read_inputs(config: Json, _: int) -> Json:
    rows, tokens = (count(config, key, 262144) for key in (_INPUT_ROWS, "vocab_size"))
    if config[_INPUT_SIZE] and rows != tokens:
        raise InputError(f"{_INPUT_ROWS} is {rows}, but must be the vocab_size {tokens}")
    return {}


def _read_experts(config: Json, _: int) -> Json:
    """The MLP is then our shared expert."""
    if not config.get("enable_moe_block"):
        return {"moe_configs": None}
    if missing := [key for key in _EXPERT_SIZES if config.get(key) is None]:
        raise InputError(f"enable_moe_block needs {missing[0]}")
    return {"ffn_hidden_size": count(config, "moe_intermediate_size", 0, least=1)}


def _write_experts(keys: Json) -> Json:
    if not keys["moe_configs"]:
        return {"enable_moe_block": False}
    return {"enable_moe_block": True, "moe_intermediate_size": keys["ffn_hidden_size"]}


GEMMA4_UNIFIED = LLAMA.derive(
    "Gemma 4 Unified",
    "gemma4_unified_text",
    "Gemma4Unified",
    has_classifier=False,
    shape=(262144, 2304, 30, 8, 9216, 262144),
    options={
        "sliding_window": Setting("sliding_window", 1024),
        "full_attention_layers": Setting("layer_types", lambda n: [*every(_PERIOD)(n), n - 1]),
        "activation": GEMMA3.options["activation"],
        "sliding_rope_theta": Setting("rope_parameters", 1e4),
        "partial_rotary_factor": Setting("partial_rotary_factor", 0.25),
        "global_head_dim": Setting("global_head_dim", 512),
        "num_global_key_value_heads": Setting("num_global_key_value_heads"),
        "attention_k_eq_v": Setting("attention_k_eq_v", False),
        "num_kv_shared_layers": Setting("num_kv_shared_layers", 0),
        "use_double_wide_mlp": Setting("use_double_wide_mlp", False),
        "final_logit_softcapping": Setting("final_logit_softcapping"),
    },
    without=("mlp_bias",),
    defaults={"rope_theta": 1e6, "tie_word_embeddings": True},
    constants={"use_qk_norm": True, "attention_multiplier": 1.0},
    # With "vision", only the tokens of an image see later ones.
    fixed={"use_bidirectional_attention": [None, "vision"]},
    assumed={"num_key_value_heads": 4, "head_dim": 256, "sliding_window": 1024},
    spellings=(Spelling(_read_layers, _write_layers, frees=("per_layer_config",)),),
    rope_types={"linear": "linear"},
    counts_scaled_positions=True,
    post_norms=True,
    scales_embedding=True,
    norms_values=True,
    proportional_rope=True,
    layer_scalars=True,
    naming=GEMMA3.naming.extended(
        {
            "qk_proj": ("layers.{}.self_attn.q_proj", "layers.{}.self_attn.k_proj"),
            "q_proj": "layers.{}.self_attn.q_proj",
            "layer_scalar": "layers.{}.layer_scalar",
        },
        norm_offset=0.0,
        bare=("layer_scalar",),
    ),
    multimodal=Multimodal("gemma4_unified", _TOWERS),
    llama_cpp=LlamaCpp(
        "gemma4",
        takes=(
            *("head_dim", *_GLOBAL.values(), "attention_k_eq_v", "use_double_wide_mlp"),
            *("sliding_rope_theta", "partial_rotary_factor", "shared_ffn_hidden_size"),
        ),
        numbers={"final_logit_softcapping": "final_logit_softcapping"},
        layers={
            "shared.linear1": GGUF_LAYERS["linear1"],
            "shared.linear2": GGUF_LAYERS["linear2"],
        },
        has_windows=True,
        lists_windows=True,
        needs_counts=(_INPUT_SIZE,),
        score_scale=lambda _: 1.0,
    ),
)
_INPUTS = {
    "layer_words": "embed_tokens_per_layer",
    "layer_projection": "per_layer_model_projection",
    "layer_norm": "per_layer_projection_norm",
    "input_gate": "layers.{}.per_layer_input_gate",
    "input_proj": "layers.{}.per_layer_projection",
    "post_norm3": "layers.{}.post_per_layer_input_norm",
}
_EXPERTS = {
    "router": "layers.{}.router.proj",
    "router_norm": "layers.{}.router.scale",
    "expert_scale": "layers.{}.router.per_expert_scale",
    "experts_norm": "layers.{}.pre_feedforward_layernorm_2",
    **mlp_names("experts.", "experts", ("gate_up_proj", "gate_up_proj", "down_proj")),
    "experts_post_norm": "layers.{}.post_feedforward_layernorm_2",
    "shared_norm": "layers.{}.pre_feedforward_layernorm",
    **mlp_names("shared.", "mlp"),
    "shared_post_norm": "layers.{}.post_feedforward_layernorm_1",
}
_ROUTER = MoeSpec(128, 8, True, num_shared_experts=1, stands_beside_mlp=True)

GEMMA4 = with_experts(
    GEMMA4_UNIFIED,
    _ROUTER,
    num_experts="num_experts",
    top_k="top_k_experts",
    shared_ffn_hidden_size="intermediate_size",
).derive(
    "Gemma 4",
    "gemma4_text",
    "Gemma4",
    has_classifier=False,
    shape=(262144, 2304, 30, 8, 9216, 131072),
    options={_INPUT_SIZE: Setting(_INPUT_SIZE, 0)},
    defaults={"sliding_window": 512},
    assumed={"sliding_window": 512, "intermediate_size": 9216, _INPUT_SIZE: 256},
    spellings=(
        *GEMMA4_UNIFIED.spellings,
        Spelling(_read_inputs, lambda keys: {_INPUT_ROWS: keys["vocab_size"]}),
        Spelling(_read_experts, _write_experts),
    ),
    may_be_dense=True,
    naming=GEMMA4_UNIFIED.naming.extended(
        _INPUTS | _EXPERTS,
        transposed=(*LLAMA.naming.transposed, "layer_projection", "input_gate", "input_proj"),
        bare=("layer_scalar", "router_norm", "expert_scale", "experts.linear1", "experts.linear2"),
    ),
    multimodal=Multimodal("gemma4", _TOWERS),
)
