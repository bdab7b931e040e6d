"""gpt-oss: attention sinks, a window in every other block, and biased experts with a clamp."""

from fleetx.spec.block import MoeSpec
from fleetx.spec.families.family import Json, Setting, Spelling
from fleetx.spec.families.llama import LLAMA, mlp_names, with_experts
from fleetx.spec.families.llama_cpp import NORM_AFTER_ATTENTION, LlamaCpp
from fleetx.spec.families.spellings import window_options, windows

_EXPERTS = "experts.linear1", "experts.linear2"
_RAMP = {"beta_fast": 32.0, "beta_slow": 1.0}
_YARN = _RAMP | {"rope_type": "yarn", "factor": 32.0, "truncate": False}
_YARN |= {"original_max_position_embeddings": 4096}


def _write_rope(keys: Json) -> Json:
    """Where config.json is silent, transformers scales. vLLM has no defaults for YaRN's ramp."""
    if (scaling := keys["rope_scaling"]) and scaling["rope_type"] == "yarn":
        return {"rope_scaling": _RAMP | scaling}
    plain = {"rope_type": "default", "rope_theta": keys["rope_theta"]}
    return {} if keys["rope_scaling"] else {"rope_parameters": plain}


GPT_OSS = with_experts(LLAMA, MoeSpec(128, 4, True)).derive(
    "gpt-oss",
    "gpt_oss",
    "GptOss",
    shape=(201088, 2880, 36, 64, 2880, 131072),
    options={
        **window_options(128, period=2),
        "swiglu_alpha": Setting("swiglu_alpha", 1.702),
        "swiglu_limit": Setting("swiglu_limit", 7.0),
    },
    without=("activation", "mlp_bias"),
    defaults={"norm_epsilon": 1e-5, "rope_theta": 1.5e5, "attention_bias": True},
    constants={"activation": "silu"},
    assumed={
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "rope_parameters": _YARN,
    },
    aliases={"num_experts": "num_local_experts"},
    spellings=(
        windows(lambda _, index: index % 2 == 0),
        Spelling(lambda *_: {}, _write_rope),
    ),
    sinks=True,
    biased=("router", "linear1", "linear2"),
    naming=LLAMA.naming.extended(
        {
            "sinks": "layers.{}.self_attn.sinks",
            "router": "layers.{}.mlp.router",
            **mlp_names("experts.", "mlp.experts", ("gate_up_proj", "gate_up_proj", "down_proj")),
        },
        transposed=("qkv_proj", "out_proj", "router", "score"),
        bare=_EXPERTS,
        interleaved=_EXPERTS[:1],
    ),
    llama_cpp=LlamaCpp(
        "gpt-oss",
        takes=("head_dim", "attention_bias"),
        fixed={"swiglu_alpha": 1.702, "swiglu_limit": 7.0},
        layers=NORM_AFTER_ATTENTION,
        has_windows=True,
        needs_head=True,
        needs_output_bias=True,
        needs_window=True,
    ),
)
