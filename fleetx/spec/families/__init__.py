"""The model families that the transformer serves, one file each."""

from fleetx.spec.families.family import Family
from fleetx.spec.families.gpt2 import GPT2

__all__ = ["FAMILIES", "GPT2", "Family"]

FAMILIES: dict[str, Family] = {family.model_type: family for family in (GPT2,)}
