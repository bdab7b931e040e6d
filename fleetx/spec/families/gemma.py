"""Gemma 3: norms on both sides of each branch, GeGLU, and five local blocks to a global one."""

import math
from typing import Any

from fleetx.spec.families.family import Setting
from fleetx.spec.families.llama import LLAMA
from fleetx.spec.families.llama_cpp import LlamaCpp
from fleetx.spec.families.naming import Multimodal
from fleetx.spec.families.spellings import periodic_windows, window_options

_VISION = "vision_tower", "multi_modal_projector"


def _llama_cpp_scale(spec: Any) -> float:
    """It takes every model of 62 blocks for the 27B."""
    share = spec.hidden_size // spec.num_attention_heads
    return 1 / math.sqrt(share if spec.num_layers == 62 else spec.head_size)


GEMMA3 = LLAMA.derive(
    "Gemma 3",
    "gemma3_text",
    "Gemma3",
    shape=(262208, 2304, 26, 8, 9216, 131072),
    options={
        **window_options(4096, period=6),
        "activation": Setting("hidden_activation", "gelu_new"),
        "sliding_rope_theta": Setting("rope_local_base_freq", 1e4),
        "query_pre_attn_scalar": Setting("query_pre_attn_scalar"),
    },
    without=("mlp_bias",),
    defaults={"rope_theta": 1e6, "tie_word_embeddings": True},
    constants={"use_qk_norm": True},
    fixed={
        "final_logit_softcapping": [None],
        "attn_logit_softcapping": [None],
        "use_bidirectional_attention": [False, None],
    },
    assumed={"num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256},
    spellings=(periodic_windows("sliding_window_pattern", 6),),
    heads_divide_width=True,
    counts_scaled_positions=True,
    post_norms=True,
    scales_embedding=True,
    naming=LLAMA.naming.extended(
        {
            "post_norm1": "layers.{}.post_attention_layernorm",
            "norm2": "layers.{}.pre_feedforward_layernorm",
            "post_norm2": "layers.{}.post_feedforward_layernorm",
        },
        norm_offset=1.0,
    ),
    multimodal=Multimodal("gemma3", dict.fromkeys(_VISION, "the vision tower")),
    llama_cpp=LlamaCpp(
        "gemma3",
        takes=("head_dim", "sliding_rope_theta"),
        has_windows=True,
        score_scale=_llama_cpp_scale,
    ),
    classifier_class="Gemma3TextForSequenceClassification",
)
