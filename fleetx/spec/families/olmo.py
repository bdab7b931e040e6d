"""OLMo 2 normalizes each branch's result, and Q and K across all heads. OLMo 3 adds windows."""

from fleetx.spec.families.family import Setting
from fleetx.spec.families.llama import LLAMA
from fleetx.spec.families.llama_cpp import LlamaCpp
from fleetx.spec.families.spellings import window_options, windows

OLMO2 = LLAMA.derive(
    "OLMo 2",
    "olmo2",
    "Olmo2",
    shape=(50304, 4096, 32, 32, 11008, 2048),
    without=("mlp_bias",),
    defaults={"norm_epsilon": 1e-5},
    constants={"use_qk_norm": True},
    pre_norms=False,
    post_norms=True,
    qk_norm_across_heads=True,
    naming=LLAMA.naming.extended(
        {
            "post_norm1": "layers.{}.post_attention_layernorm",
            "post_norm2": "layers.{}.post_feedforward_layernorm",
        }
    ),
    llama_cpp=LlamaCpp(
        "olmo2",
        fixed={"sliding_rope_theta": lambda spec: spec.sliding_window and spec.rope_theta},
        has_windows=True,
        needs_head=True,
    ),
)

OLMO3 = OLMO2.derive(
    "OLMo 3",
    "olmo3",
    "Olmo3",
    options={**window_options(4096, period=4), "sliding_rope_theta": Setting("rope_parameters")},
    defaults={"rope_theta": 5e5, "sliding_rope_theta": 5e5},
    spellings=(windows(lambda _, index: index % 4 < 3),),
)
