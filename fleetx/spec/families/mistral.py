"""Mistral is Llama with a sliding window. Mixtral has experts in place of its MLP."""

from fleetx.spec.block import MoeSpec
from fleetx.spec.families.family import Setting
from fleetx.spec.families.llama import BIASES, LLAMA, mlp_names, with_experts

MISTRAL = LLAMA.derive(
    "Mistral",
    "mistral",
    "Mistral",
    shape=(32000, 4096, 32, 32, 14336, 131072),
    options={"sliding_window": Setting("sliding_window", 4096)},
    without=BIASES,
    fixed={"layer_types": [None]},
    assumed={"num_key_value_heads": 8},
)

MIXTRAL = with_experts(MISTRAL, MoeSpec(8, 2, True)).derive(
    "Mixtral",
    "mixtral",
    "Mixtral",
    defaults={"norm_epsilon": 1e-5, "rope_theta": 1e6, "sliding_window": None},
    fixed={"router_jitter_noise": [0.0, None]},
    aliases={"num_experts": "num_local_experts"},
    naming=LLAMA.naming.extended(
        {
            "router": "layers.{}.block_sparse_moe.gate",
            **mlp_names("experts.", "block_sparse_moe.experts.{}", ("w1", "w3", "w2")),
        },
        in_memory={"router": "layers.{}.mlp.gate"},
    ),
)
