"""ERNIE 4.5 is Llama with RoPE on neighbouring channels. Its MoE has a selection bias."""

from fleetx.spec.block import MoeSpec
from fleetx.spec.families.family import Json, Setting
from fleetx.spec.families.llama import BIASES, EXPERT_SIZE, LLAMA, mlp_names, with_experts
from fleetx.spec.families.llama_cpp import DENSE_FIRST, LlamaCpp
from fleetx.spec.families.spellings import count, dense_layers, dense_options

_START, _END, _INTERVAL = (f"moe_layer_{x}" for x in ("start_index", "end_index", "interval"))
_FUSED = "up_gate_proj", "up_gate_proj", "down_proj"  # the gate comes first all the same
# The repositories that end in -Paddle fuse the matrices, and have inputs along their rows.
_PADDLE = LLAMA.naming.extended(
    {
        "qkv_proj": ("layers.{}.self_attn.qkv_proj",) * 3,
        **mlp_names("", "mlp", _FUSED),
        **mlp_names("experts.", "mlp.experts.{}", _FUSED),
        **mlp_names("shared.", "mlp.shared_experts", _FUSED),
        "selection_bias": "layers.{}.mlp.moe_statics.e_score_correction_bias",
    },
    transposed=("lm_head",),
    prefix="ernie.",
    rows=("selection_bias",),
)


def _read_dense(config: Json, layers: int) -> list[int]:
    start, interval = count(config, _START, 1), count(config, _INTERVAL, 1, 1)
    end = layers if (end := count(config, _END, -1, -1)) == -1 else end
    return [index for index in range(layers) if (index + 1) % interval or not start <= index <= end]


def _write_dense(dense: list[int], layers: int) -> Json:
    sparse = sorted(set(range(layers)) - set(dense)) or [layers]
    interval = sparse[1] - sparse[0] if len(sparse) > 1 else 1
    return {_START: sparse[0], _END: sparse[-1], _INTERVAL: interval}


ERNIE = LLAMA.derive(
    "ERNIE 4.5",
    "ernie4_5",
    "Ernie4_5",
    has_classifier=False,
    shape=(103424, 1024, 18, 16, 3072, 131072),
    options={"use_bias": Setting("use_bias", False)},
    without=BIASES,
    defaults={"norm_epsilon": 1e-5, "rope_theta": 5e5, "tie_word_embeddings": True},
    constants={"rope_interleave": True},
    assumed={"num_key_value_heads": 2, "head_dim": 128},
    biases={"use_bias": ("qkv_proj", "out_proj", "linear1", "linear2")},
    regularization={},
    paddle_naming=_PADDLE,
    llama_cpp=LlamaCpp(
        "ernie4_5", takes=("head_dim",), otherwise=LLAMA.llama_cpp, rotates_neighbours=True
    ),
    fixed={"use_rmsnorm": [True], "compression_ratio": [1.0]},  # only ERNIE's own code reads these
)

ERNIE_MOE = with_experts(
    ERNIE,
    MoeSpec(64, 6, True, num_shared_experts=2, has_selection_bias=True),
    num_experts="moe_num_experts",
    top_k="moe_k",
    num_shared_experts="moe_num_shared_experts",
).derive(
    "ERNIE 4.5 MoE",
    "ernie4_5_moe",
    "Ernie4_5_Moe",
    has_classifier=False,
    shape=(103424, 2560, 28, 20, 1536, 131072),
    sizes=EXPERT_SIZE,
    options=dense_options(first=1),
    without=("use_bias",),
    fixed={
        "use_bias": [False, None],  # it reaches the head too
        "moe_norm_min": [1e-12],
        "moe_gate_act": ["softmax"],
        "moe_use_aux_free": [True],
    },
    assumed={"num_key_value_heads": 4, "head_dim": None},
    aliases={"num_experts": "moe_num_experts", "num_experts_per_tok": "moe_k"},
    spellings=(dense_layers(_read_dense, _write_dense, 12288),),
    naming=LLAMA.naming.extended(
        {"selection_bias": "layers.{}.mlp.moe_statics.e_score_correction_bias"},
        rows=("selection_bias",),
        in_memory={"selection_bias": "layers.{}.mlp.gate.moe_statics.e_score_correction_bias"},
    ),
    paddle_naming=_PADDLE,
    prediction_heads=r"mtp_\w+\.{head}\.",
    llama_cpp=LlamaCpp(
        "ernie4_5-moe",
        takes=("head_dim", "num_shared_experts"),
        fixed=DENSE_FIRST,
        rotates_neighbours=True,
    ),
)
