"""The model families that the transformer serves."""

from fleetx.spec.families.family import Family, Json, Naming, Setting
from fleetx.spec.families.gpt2 import GPT2
from fleetx.spec.families.granite import GRANITE_MOE
from fleetx.spec.families.llama import LLAMA
from fleetx.spec.families.mistral import MISTRAL, MIXTRAL
from fleetx.spec.families.qwen import QWEN2, QWEN3, QWEN3_MOE

__all__ = ["FAMILIES", "GPT2", "LLAMA", "QWEN2", "Family", "Json", "Naming", "Setting"]

FAMILIES = {
    family.model_type: family
    for family in (GPT2, LLAMA, MISTRAL, QWEN2, QWEN3, MIXTRAL, QWEN3_MOE, GRANITE_MOE)
}
# The `Model` keys that only some families have.
OPTION_KEYS = tuple(dict.fromkeys(key for family in FAMILIES.values() for key in family.options))
