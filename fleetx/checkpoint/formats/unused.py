"""What a published model holds beside its language model: other towers, and prediction heads."""

import re

from fleetx.common.errors import InputError
from fleetx.spec.families import Family, Json
from fleetx.spec.families.spellings import count
from fleetx.spec.transformer import TransformerSpec

PREDICTION_WEIGHTS = "the multi-token prediction weights"
IDLE_WEIGHTS = "the key and value weights that no block uses"
_MOST_HEADS = 64


class Unused:
    """The tensors that we may leave out, because the family or config.json announces them."""

    def __init__(self, where: object, config: Json, spec: TransformerSpec) -> None:
        family = spec.family
        self._patterns: dict[str, str] = {}  # each with what a message calls it
        self._met: set[str] = set()
        self._multimodal = whole = family.multimodal
        is_whole = whole and whole.model_type == config.get("model_type")
        self._towers = whole.towers if whole and is_whole else {}
        if self._towers:
            self._patterns |= {rf"{module}\.": title for module, title in self._towers.items()}
            config = config.get("text_config") or {}
        for head in range(_count_heads(where, config, family)):
            pattern = family.prediction_heads.format(head=head, block=spec.num_layers + head)
            self._patterns[pattern] = PREDICTION_WEIGHTS
        for block in range(spec.first_reusing_layer, spec.num_layers):
            pattern = rf"layers\.{block}\.self_attn\.[kv]_(proj|norm)\."
            self._patterns[pattern] = IDLE_WEIGHTS
        namings = filter(None, (family.naming, family.paddle_naming))
        self._prefix = "|".join(re.escape(naming.prefix) for naming in namings)

    def title_of(self, name: str) -> str | None:
        """What a message calls the part that has this tensor. None for the language model."""
        for pattern, title in self._patterns.items():
            if re.match(f"({self._prefix})?{pattern}", self.text_name(name)):
                self._met.add(pattern)
                return title
        return None

    def leaves_out(self, name: str) -> bool:
        return bool(self.title_of(name))

    @property
    def left_out(self) -> tuple[str, ...]:
        """Of the names that it has seen. Many files announce heads that they lack."""
        return tuple(dict.fromkeys(x for key, x in self._patterns.items() if key in self._met))

    @property
    def has_towers(self) -> bool:
        return any(title in self.left_out for title in self._towers.values())

    def text_name(self, name: str) -> str:
        """Without the text tower's prefix, which transformers keeps when it saves that alone."""
        return self._multimodal.text_name(name) if self._multimodal else name


def _count_heads(where: object, config: Json, family: Family) -> int:
    if "{" not in family.prediction_heads:  # one pattern for all, which need no announcement
        return 1 if family.prediction_heads else 0
    key = family.heads_key if family.heads_key in config else "num_mtp_layers"
    try:
        heads = count(config, key, 0)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    if heads > _MOST_HEADS:
        raise InputError(f"{where}: {key} is {heads}, which is not a valid size")
    return heads
