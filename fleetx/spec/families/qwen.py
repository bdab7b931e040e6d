"""Qwen2 is Llama with biases on Q, K and V. Qwen3 normalizes Q and K instead.

Their MoEs have experts in all blocks, or in some. Qwen2-MoE also has a gated shared expert.
"""

from fleetx.common.errors import InputError
from fleetx.spec.block import MoeSpec
from fleetx.spec.families.family import Json, Setting, Spelling
from fleetx.spec.families.llama import BIASES, EXPERT_SIZE, LLAMA, mlp_names, with_experts
from fleetx.spec.families.llama_cpp import LlamaCpp
from fleetx.spec.families.spellings import (
    SLIDING,
    count,
    dense_layers,
    dense_options,
    window_options,
    windows,
)

_SWITCH, _BORDER = "use_sliding_window", "max_window_layers"
_LATE = windows(lambda config, index: index >= count(config, _BORDER, 28), _SWITCH, overrules=True)
_EARLY = windows(lambda x, index: index % 2 == 0 and index < count(x, _BORDER, 28), _SWITCH)
_ROUTER = {"num_experts": "num_experts", "norm_topk_prob": "norm_topk_prob"}


def _write_windows(keys: Json) -> Json:
    """Older readers know only the border."""
    theirs = _LATE.write(keys)
    return theirs | {_BORDER: [*theirs["layer_types"], SLIDING].index(SLIDING)}


def _read_dense(config: Json, layers: int) -> list[int]:
    """Every `decoder_sparse_step`th block has experts, unless it is among `mlp_only_layers`."""
    step, listed = count(config, "decoder_sparse_step", 1, 1), config.get("mlp_only_layers") or []
    if type(listed) is not list or any(type(index) is not int for index in listed):
        raise InputError(f"mlp_only_layers is {listed!r}, but should list the numbers of blocks")
    return [index for index in range(layers) if index in listed or (index + 1) % step]


def _write_dense(dense: list[int], _: int) -> Json:
    return {"decoder_sparse_step": 1, "mlp_only_layers": dense}


def sparse_steps(size: int) -> Spelling:
    return dense_layers(_read_dense, _write_dense, size)


QWEN2 = LLAMA.derive(
    "Qwen2",
    "qwen2",
    "Qwen2",
    shape=(151936, 4096, 32, 32, 22016, 32768),
    options=window_options(None),
    without=BIASES,
    spellings=(Spelling(_LATE.read, _write_windows),),
    biased=("qkv_proj",),
    llama_cpp=LlamaCpp("qwen2", otherwise=LLAMA.llama_cpp),
    assumed={"num_key_value_heads": 32},
)

QWEN3 = QWEN2.derive(
    "Qwen3",
    "qwen3",
    "Qwen3",
    options={"attention_bias": Setting("attention_bias", False)},
    defaults={"head_dim": 128},
    constants={"use_qk_norm": True},
    biased=(),
    llama_cpp=LlamaCpp("qwen3", takes=("head_dim",)),
)

QWEN2_MOE = with_experts(
    QWEN2,
    MoeSpec(60, 4, False, num_shared_experts=4, gates_shared=True),
    **_ROUTER,
    shared_ffn_hidden_size="shared_expert_intermediate_size",
).derive(
    "Qwen2-MoE",
    "qwen2_moe",
    "Qwen2Moe",
    shape=(151936, 2048, 24, 16, 1408, 32768),
    sizes=EXPERT_SIZE,
    options={"attention_bias": Setting("qkv_bias", True), **dense_options()},
    assumed={"num_key_value_heads": 16, "shared_expert_intermediate_size": 5632},
    spellings=(_EARLY, sparse_steps(5632)),
    biased=(),
    biases={"attention_bias": ("qkv_proj",)},
    naming=LLAMA.naming.extended(
        {
            **mlp_names("shared.", "mlp.shared_expert"),
            "shared_gate": "layers.{}.mlp.shared_expert_gate",
        }
    ),
    llama_cpp=LlamaCpp(
        "qwen2moe",
        takes=("attention_bias", "shared_ffn_hidden_size"),
        fixed={"norm_topk_prob": False},
        needs_head=True,
    ),
)

QWEN3_MOE = with_experts(QWEN3, MoeSpec(128, 8, False), **_ROUTER).derive(
    "Qwen3-MoE",
    "qwen3_moe",
    "Qwen3Moe",
    shape=(151936, 2048, 24, 32, 768, 32768),
    sizes=EXPERT_SIZE,
    options=dense_options(),
    without=("sliding_window", "full_attention_layers"),
    defaults={"head_dim": None},
    fixed={_SWITCH: [False]},
    aliases={"num_local_experts": "num_experts"},
    spellings=(sparse_steps(6144),),
    llama_cpp=LlamaCpp("qwen3moe", takes=("head_dim",)),
    assumed={"num_key_value_heads": 4},
)
