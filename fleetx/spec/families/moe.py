"""Mixtral, Qwen3-MoE and Granite MoE: dense families with an MoE in place of the MLP."""

from dataclasses import replace

from fleetx.spec.block import MoeSpec
from fleetx.spec.families.family import Naming, Setting
from fleetx.spec.families.llama import LLAMA, LLAMA_OPTIONS
from fleetx.spec.families.mistral import MISTRAL
from fleetx.spec.families.qwen import QWEN3

_KEYS = {"num_experts": "num_local_experts", "top_k": "num_experts_per_tok"}
_REGULARIZATION = {
    **LLAMA.regularization,
    "router_aux_loss_coef": Setting("router_aux_loss_coef", 0.001),
    "output_router_logits": Setting("output_router_logits", False),
}


def _naming(module: str, router: str, gate: str, up: str, down: str) -> Naming:
    router, gate, up, down = (f"layers.{{}}.{module}.{name}" for name in (router, gate, up, down))
    layers = {**LLAMA.naming.layers, "router": router, "linear1": (gate, up), "linear2": down}
    return replace(LLAMA.naming, layers=layers, transposed=(*LLAMA.naming.transposed, "router"))


MIXTRAL = replace(
    MISTRAL,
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
    naming=_naming("block_sparse_moe", "gate", *(f"experts.{{}}.w{n}" for n in (1, 3, 2))),
    regularization=_REGULARIZATION,
    moe=MoeSpec(8, 2, True),
    moe_keys=_KEYS,
    aliases={"num_experts": "num_local_experts"},
)

QWEN3_MOE = replace(
    QWEN3,
    title="Qwen3-MoE",
    model_type="qwen3_moe",
    language_model_class="Qwen3MoeForCausalLM",
    classifier_class="Qwen3MoeForSequenceClassification",
    sizes={**QWEN3.sizes, "ffn_hidden_size": Setting("moe_intermediate_size", 768)},
    options={**LLAMA_OPTIONS, "attention_bias": Setting("attention_bias", False)},
    fixed={
        "decoder_sparse_step": [1],
        "mlp_only_layers": [[], None],
        "use_sliding_window": [False],
    },
    naming=_naming("mlp", "gate", *(f"experts.{{}}.{x}_proj" for x in ("gate", "up", "down"))),
    regularization=_REGULARIZATION,
    moe=MoeSpec(128, 8, False),
    moe_keys={**_KEYS, "num_experts": "num_experts", "norm_topk_prob": "norm_topk_prob"},
    aliases={"num_local_experts": "num_experts"},
)

GRANITE_MOE = replace(
    LLAMA,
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
    naming=_naming(
        "block_sparse_moe", "router.layer", "input_linear", "input_linear", "output_linear"
    ),
    regularization=_REGULARIZATION,
    moe=MoeSpec(8, 2, True),
    moe_keys=_KEYS,
)
