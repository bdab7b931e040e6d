"""The model families that the transformer serves."""

from fleetx.spec.families.deepseek import DEEPSEEK_V3
from fleetx.spec.families.ernie import ERNIE, ERNIE_MOE
from fleetx.spec.families.family import Family, Json, Setting
from fleetx.spec.families.gemma import GEMMA3
from fleetx.spec.families.gemma4 import GEMMA4, GEMMA4_UNIFIED
from fleetx.spec.families.glm import GLM4_MOE
from fleetx.spec.families.gpt2 import GPT2
from fleetx.spec.families.gpt_oss import GPT_OSS
from fleetx.spec.families.granite import GRANITE, GRANITE4, GRANITE_MOE
from fleetx.spec.families.lfm import LFM2, LFM2_MOE
from fleetx.spec.families.llama import LLAMA
from fleetx.spec.families.mistral import MISTRAL, MIXTRAL
from fleetx.spec.families.naming import Naming
from fleetx.spec.families.olmo import OLMO2, OLMO3
from fleetx.spec.families.phi import PHI3
from fleetx.spec.families.qwen import QWEN2, QWEN2_MOE, QWEN3, QWEN3_MOE
from fleetx.spec.families.qwen_hybrid import QWEN3_5, QWEN3_5_MOE, QWEN3_NEXT
from fleetx.spec.families.smollm import SMOLLM3

__all__ = ["FAMILIES", "GPT2", "LLAMA", "QWEN2", "Family", "Json", "Naming", "Setting"]

FAMILIES = {
    family.model_type: family
    for family in (
        *(GPT2, LLAMA, MISTRAL, QWEN2, QWEN3, MIXTRAL, QWEN2_MOE, QWEN3_MOE, ERNIE, ERNIE_MOE),
        *(GRANITE, GRANITE_MOE, GRANITE4, SMOLLM3, PHI3, GEMMA3, OLMO2, OLMO3, GLM4_MOE),
        *(DEEPSEEK_V3, GPT_OSS, GEMMA4, GEMMA4_UNIFIED),
        *(QWEN3_NEXT, QWEN3_5, QWEN3_5_MOE, LFM2, LFM2_MOE),
    )
}
# The `Model` keys that only some families have.
OPTION_KEYS = tuple(dict.fromkeys(key for family in FAMILIES.values() for key in family.options))
