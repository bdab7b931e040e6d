"""Mistral is Llama with a sliding window. Mixtral has experts in place of its MLP."""

from dataclasses import replace

from fleetx.spec.families.family import Setting
from fleetx.spec.families.llama import LLAMA, LLAMA_OPTIONS, with_experts

MISTRAL = replace(
    LLAMA,
    title="Mistral",
    model_type="mistral",
    language_model_class="MistralForCausalLM",
    classifier_class="MistralForSequenceClassification",
    sizes={**LLAMA.sizes, "max_position_embeddings": Setting("max_position_embeddings", 131072)},
    options={**LLAMA_OPTIONS, "sliding_window": Setting("sliding_window", 4096)},
    fixed={"layer_types": [None]},
)

MIXTRAL = replace(
    with_experts(MISTRAL, "block_sparse_moe", "gate", *(f"experts.{{}}.w{n}" for n in (1, 3, 2))),
    title="Mixtral",
    model_type="mixtral",
    language_model_class="MixtralForCausalLM",
    classifier_class="MixtralForSequenceClassification",
    options={
        **LLAMA_OPTIONS,
        "norm_epsilon": Setting("rms_norm_eps", 1e-5),
        "rope_theta": Setting("rope_theta", 1e6),
        "sliding_window": Setting("sliding_window", None),
    },
    fixed={**MISTRAL.fixed, "router_jitter_noise": [0.0, None]},
    aliases={"num_experts": "num_local_experts"},
)
