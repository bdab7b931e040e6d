"""What a family tells: how Hugging Face spells its settings and names its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Family:
    title: str  # for messages
    model_type: str  # in config.json
    language_model_class: str
    classifier_class: str
    sizes: Mapping[str, tuple[str, int | None]]  # for each of our keys, theirs and its default
    fixed: Mapping[str, list[Any]]  # their settings that we cannot vary, and the values allowed
    prefix: str  # of all tensors but a head's; some files leave it out
    layers: Mapping[str, str]  # their name for each of our layers; {} is the block's number
    ignored: str  # a pattern for their buffers that hold no weights
