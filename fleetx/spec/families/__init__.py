"""The model families that the transformer serves."""

from fleetx.spec.families.deepseek import DEEPSEEK_V3
from fleetx.spec.families.ernie import ERNIE, ERNIE_MOE
from fleetx.spec.families.family import Family, Json, Setting
from fleetx.spec.families.gemma import GEMMA3
from fleetx.spec.families.glm import GLM4_MOE
from fleetx.spec.families.gpt2 import GPT2
from fleetx.spec.families.gpt_oss import GPT_OSS
from fleetx.spec.families.granite import GRANITE, GRANITE4, GRANITE_MOE
from fleetx.spec.families.llama import LLAMA
from fleetx.spec.families.mistral import MISTRAL, MIXTRAL
from fleetx.spec.families.naming import Naming
from fleetx.spec.families.olmo import OLMO2, OLMO3
from fleetx.spec.families.phi import PHI3
from fleetx.spec.families.qwen import QWEN2, QWEN2_MOE, QWEN3, QWEN3_MOE
from fleetx.spec.families.smollm import SMOLLM3

__all__ = ["FAMILIES", "GPT2", "LLAMA", "QWEN2", "Family", "Json", "Naming", "Setting"]

FAMILIES = {
    family.model_type: family
    for family in (
        *(GPT2, LLAMA, MISTRAL, QWEN2, QWEN3, MIXTRAL, QWEN2_MOE, QWEN3_MOE, ERNIE, ERNIE_MOE),
        *(GRANITE, GRANITE_MOE, GRANITE4, SMOLLM3, PHI3, GEMMA3, OLMO2, OLMO3, GLM4_MOE),
        *(DEEPSEEK_V3, GPT_OSS),
    )
}
# The `Model` keys that only some families have.
OPTION_KEYS = tuple(dict.fromkeys(key for family in FAMILIES.values() for key in family.options))
_RECURRENT = "linear_attention_layers", "linear_num_key_heads", "linear_num_value_heads"
_RECURRENT += "linear_key_head_dim", "linear_value_head_dim", "linear_conv_kernel_dim"
_RECURRENT += "conv_layers", "conv_kernel_size", "conv_bias"
OPTION_KEYS = tuple(dict.fromkeys([*OPTION_KEYS, *_RECURRENT]))
