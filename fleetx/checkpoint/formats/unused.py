"""What a published model holds beside its language model: other towers, and prediction heads."""

import re

from fleetx.common.errors import InputError
from fleetx.spec.families import Json
from fleetx.spec.families.spellings import count
from fleetx.spec.transformer import TransformerSpec

HEADS = "num_nextn_predict_layers"
PREDICTION_WEIGHTS = "the multi-token prediction weights"
_MOST_HEADS = 64


class Unused:
    """The tensors that we may leave out, because config.json announces them."""

    def __init__(self, where: object, config: Json, spec: TransformerSpec) -> None:
        family = spec.family
        self._patterns: dict[str, str] = {}  # each with what a message calls it
        self._met: set[str] = set()
        whole = family.multimodal
        self._whole = whole if whole and whole.model_type == config.get("model_type") else None
        if self._whole:
            self._patterns |= {rf"{module}\.": x for module, x in self._whole.towers.items()}
            config = config.get("text_config") or {}
        for head in range(_count_heads(where, config) if family.prediction_heads else 0):
            pattern = family.prediction_heads.format(head=head, block=spec.num_layers + head)
            self._patterns[pattern] = PREDICTION_WEIGHTS
        namings = filter(None, (family.naming, family.paddle_naming))
        self._prefix = "|".join(re.escape(naming.prefix) for naming in namings)

    def leaves_out(self, name: str) -> bool:
        for pattern in self._patterns:
            if re.match(f"({self._prefix})?{pattern}", self.text_name(name)):
                self._met.add(pattern)
                return True
        return False

    @property
    def left_out(self) -> tuple[str, ...]:
        """Of the names that `leaves_out` has seen. Many files announce heads that they lack."""
        return tuple(dict.fromkeys(x for key, x in self._patterns.items() if key in self._met))

    def text_name(self, name: str) -> str:
        """As a model that has only the text tower would have it."""
        return self._whole.text_name(name) if self._whole else name


def _count_heads(where: object, config: Json) -> int:
    key = HEADS if HEADS in config else "num_mtp_layers"
    try:
        heads = count(config, key, 0)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    if heads > _MOST_HEADS:
        raise InputError(f"{where}: {key} is {heads}, which is not a valid size")
    return heads
