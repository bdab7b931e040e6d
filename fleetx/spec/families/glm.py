"""GLM-4.5: partial RoPE, and DeepSeek-V3's router."""

from dataclasses import replace

from fleetx.spec.families.deepseek import LLAMA_CPP_EXPERTS, ROUTER, ROUTER_KEYS
from fleetx.spec.families.family import Setting
from fleetx.spec.families.llama import EXPERT_SIZE, LLAMA
from fleetx.spec.families.llama_cpp import NORM_AFTER_ATTENTION, LlamaCpp
from fleetx.spec.families.spellings import dense_options, first_dense

GLM4_MOE = LLAMA.derive(
    "GLM-4.5",
    "glm4_moe",
    "Glm4Moe",
    has_classifier=False,
    shape=(151552, 4096, 46, 96, 1408, 131072),
    sizes=EXPERT_SIZE,
    options={
        **dense_options(1, "first_k_dense_replace"),
        "partial_rotary_factor": Setting("partial_rotary_factor", 0.5),
        "use_qk_norm": Setting("use_qk_norm", False),
    },
    without=("mlp_bias",),
    defaults={"norm_epsilon": 1e-5},
    assumed={"num_key_value_heads": 8},
    aliases={"num_local_experts": "n_routed_experts"},
    spellings=(first_dense(1, 10944),),
    biases={"attention_bias": ("qkv_proj",)},
    moe=replace(ROUTER, num_experts=128, routed_scaling_factor=1.0),
    moe_keys=ROUTER_KEYS,
    stores_empty_shared=True,
    prediction_heads=r"layers\.{block}\.",
    llama_cpp=LlamaCpp(
        "glm4moe",
        takes=(*ROUTER_KEYS, "head_dim", "attention_bias", "partial_rotary_factor", "use_qk_norm"),
        fixed=LLAMA_CPP_EXPERTS,
        layers=NORM_AFTER_ATTENTION,
        cannot_adapt=("out_proj", "linear2"),
    ),
)
