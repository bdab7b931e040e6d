"""Qwen2 is Llama with biases on Q, K and V. Qwen3 normalizes Q and K instead.

Qwen3-MoE has experts in all of its blocks, or in some.
"""

from dataclasses import replace

from fleetx.common.errors import InputError
from fleetx.spec.block import MoeSpec
from fleetx.spec.families.family import Json, LlamaCpp, Setting
from fleetx.spec.families.llama import GGUF_LAYERS, LLAMA, LLAMA_OPTIONS, with_experts

_FULL, _SLIDING = "full_attention", "sliding_attention"


def _read_windows(config: Json, layers: int) -> Json:
    window = config.get("use_sliding_window") and config.get("sliding_window", 4096)
    kinds, first = config.get("layer_types"), config.get("max_window_layers", 28)
    if kinds is None and isinstance(first, int):
        kinds = [_SLIDING if window and index >= first else _FULL for index in range(layers)]
    if not isinstance(kinds, list) or kinds.count(_FULL) + kinds.count(_SLIDING) != layers:
        raise InputError(f"layer_types needs {_FULL} or {_SLIDING} for each layer")
    if not window or _SLIDING not in kinds:
        return {"sliding_window": None, "full_attention_layers": None}
    full = [index for index, kind in enumerate(kinds) if kind == _FULL]
    return {"sliding_window": window, "full_attention_layers": full}


def _write_windows(keys: Json) -> Json:
    slides, full = keys["sliding_window"] != -1, keys["full_attention_layers"] or ()
    kinds = [_SLIDING if slides and n not in full else _FULL for n in range(keys["num_layers"])]
    first = [*kinds, _SLIDING].index(_SLIDING)
    return {"use_sliding_window": slides, "max_window_layers": first, "layer_types": kinds}


def _read_dense_layers(config: Json, layers: int) -> Json:
    """Every `decoder_sparse_step`th block has experts, unless it is among `mlp_only_layers`."""
    step, listed = config.get("decoder_sparse_step", 1), config.get("mlp_only_layers") or []
    if type(step) is not int or step < 1:
        raise InputError(f"decoder_sparse_step is {step!r}, but should be a count")
    if type(listed) is not list or any(type(index) is not int for index in listed):
        raise InputError(f"mlp_only_layers is {listed!r}, but should list the numbers of blocks")
    dense = [index for index in range(layers) if index in listed or (index + 1) % step]
    size = config.get("intermediate_size") or 6144
    return {"mlp_only_layers": dense, "dense_ffn_hidden_size": size if dense else None}


def _write_dense_layers(keys: Json) -> Json:
    dense, size = keys["mlp_only_layers"] or [], keys["dense_ffn_hidden_size"] or ...
    return {"decoder_sparse_step": 1, "mlp_only_layers": dense, "intermediate_size": size}


QWEN2 = replace(
    LLAMA,
    title="Qwen2",
    model_type="qwen2",
    language_model_class="Qwen2ForCausalLM",
    classifier_class="Qwen2ForSequenceClassification",
    sizes={**LLAMA.sizes, "max_position_embeddings": Setting("max_position_embeddings", 32768)},
    options={
        **LLAMA_OPTIONS,
        "sliding_window": Setting("sliding_window", None),
        "full_attention_layers": Setting("layer_types", None),
    },
    llama_cpp=LlamaCpp("qwen2", GGUF_LAYERS, ("a head_dim of its own", "the rope_scaling llama3")),
    biased=("qkv_proj",),
    read_options=_read_windows,
    write_options=_write_windows,
)

QWEN3 = replace(
    QWEN2,
    title="Qwen3",
    model_type="qwen3",
    language_model_class="Qwen3ForCausalLM",
    classifier_class="Qwen3ForSequenceClassification",
    options={
        **QWEN2.options,
        "head_dim": Setting("head_dim", 128),
        "attention_bias": Setting("attention_bias", False),
    },
    llama_cpp=LlamaCpp("qwen3", GGUF_LAYERS, ("attention_bias", "the rope_scaling llama3")),
    qk_norm=True,
    biased=(),
)

QWEN3_MOE = replace(
    with_experts(QWEN3, "mlp", "gate", *(f"experts.{{}}.{x}_proj" for x in ("gate", "up", "down"))),
    title="Qwen3-MoE",
    model_type="qwen3_moe",
    language_model_class="Qwen3MoeForCausalLM",
    classifier_class="Qwen3MoeForSequenceClassification",
    sizes={**QWEN3.sizes, "ffn_hidden_size": Setting("moe_intermediate_size", 768)},
    options={
        **LLAMA_OPTIONS,
        "attention_bias": Setting("attention_bias", False),
        "mlp_only_layers": Setting("mlp_only_layers", None),
        "dense_ffn_hidden_size": Setting("intermediate_size", None),
    },
    fixed={"use_sliding_window": [False]},
    llama_cpp=LlamaCpp("qwen3moe", GGUF_LAYERS, (*QWEN3.llama_cpp.lacks, "mlp_only_layers")),
    moe=MoeSpec(128, 8, False),
    moe_keys={
        "num_experts": "num_experts",
        "top_k": "num_experts_per_tok",
        "norm_topk_prob": "norm_topk_prob",
    },
    aliases={"num_local_experts": "num_experts"},
    read_options=_read_dense_layers,
    write_options=_write_dense_layers,
)
