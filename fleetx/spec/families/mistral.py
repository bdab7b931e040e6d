"""Mistral: Llama with a sliding window."""

from dataclasses import replace

from fleetx.spec.families.family import Setting
from fleetx.spec.families.llama import LLAMA, LLAMA_OPTIONS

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
