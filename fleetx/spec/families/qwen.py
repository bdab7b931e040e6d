"""Qwen2 is Llama with biases on Q, K and V. Qwen3 normalizes Q and K instead."""

from dataclasses import replace

from fleetx.spec.families.family import Setting
from fleetx.spec.families.llama import LLAMA, LLAMA_OPTIONS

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
    biased=("qkv_proj",),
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
    qk_norm=True,
    biased=(),
)
