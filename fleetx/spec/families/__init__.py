"""The model families that the transformer serves."""

from fleetx.spec.families.family import Family, Naming, Setting
from fleetx.spec.families.gpt2 import GPT2
from fleetx.spec.families.llama import LLAMA
from fleetx.spec.families.mistral import MISTRAL
from fleetx.spec.families.qwen import QWEN2, QWEN3

__all__ = ["FAMILIES", "GPT2", "LLAMA", "MISTRAL", "QWEN2", "QWEN3", "Family", "Naming", "Setting"]

FAMILIES = {family.model_type: family for family in (GPT2, LLAMA, MISTRAL, QWEN2, QWEN3)}
# The `Model` keys that only some families have.
OPTION_KEYS = tuple(dict.fromkeys(key for family in FAMILIES.values() for key in family.options))
