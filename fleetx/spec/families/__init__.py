"""The model families that the transformer serves."""

from fleetx.spec.families.family import Family, Naming, Setting
from fleetx.spec.families.gpt2 import GPT2
from fleetx.spec.families.llama import LLAMA
from fleetx.spec.families.mistral import MISTRAL
from fleetx.spec.families.moe import GRANITE_MOE, MIXTRAL, QWEN3_MOE
from fleetx.spec.families.qwen import QWEN2, QWEN3

__all__ = [
    "FAMILIES",
    "GPT2",
    "GRANITE_MOE",
    "LLAMA",
    "MISTRAL",
    "MIXTRAL",
    "QWEN2",
    "QWEN3",
    "QWEN3_MOE",
    "Family",
    "Naming",
    "Setting",
]

FAMILIES = {
    family.model_type: family
    for family in (GPT2, LLAMA, MISTRAL, QWEN2, QWEN3, MIXTRAL, QWEN3_MOE, GRANITE_MOE)
}
# The `Model` keys that only some families have.
OPTION_KEYS = tuple(dict.fromkeys(key for family in FAMILIES.values() for key in family.options))
