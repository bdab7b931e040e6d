"""Granite MoE: Llama with experts, and with four multipliers."""

from dataclasses import replace

from fleetx.spec.families.family import Setting
from fleetx.spec.families.llama import LLAMA, LLAMA_OPTIONS, with_experts

_LAYERS = "router.layer", "input_linear", "input_linear", "output_linear"

GRANITE_MOE = replace(
    with_experts(LLAMA, "block_sparse_moe", *_LAYERS),
    title="Granite MoE",
    model_type="granitemoe",
    language_model_class="GraniteMoeForCausalLM",
    classifier_class="",  # transformers has none
    options={
        **{key: setting for key, setting in LLAMA_OPTIONS.items() if key != "head_dim"},
        "attention_bias": Setting("attention_bias", False),
        "embedding_multiplier": Setting("embedding_multiplier", 1.0),
        "residual_multiplier": Setting("residual_multiplier", 1.0),
        "attention_multiplier": Setting("attention_multiplier", None),
        "logits_scaling": Setting("logits_scaling", 1.0),
    },
    llama_cpp=replace(
        LLAMA.llama_cpp,
        architecture="granitemoe",
        lacks=("the rope_scaling llama3",),
        numbers={
            "embedding_multiplier": "embedding_scale",
            "residual_multiplier": "residual_scale",
            "attention_multiplier": "attention.scale",
            "logits_scaling": "logit_scale",
        },
    ),
    # transformers' default is 1, and ours the usual scale.
    read_options=lambda x, _: {"attention_multiplier": x.get("attention_multiplier", 1.0)},
)
