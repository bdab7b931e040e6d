"""A longer context for pretrained weights, of which the user need only give the factor."""

from pydantic import ValidationError

from fleetx.config.architecture_sections import RopeScalingConfig
from fleetx.config.fields import ConfigError, complaint_of
from fleetx.spec.rope import ROPE_KEYS
from fleetx.spec.transformer import TransformerSpec

KEY = "Model.rope_scaling"


def completed(given: RopeScalingConfig, stored: TransformerSpec) -> tuple[RopeScalingConfig, int]:
    """With the `max_position_embeddings` that suit it.

    For weights that have been stretched so, as on a resume, it gives what they have.
    """
    earlier, types = stored.rope_scaling, [*stored.family.rope_types.values()]
    usual = earlier.rope_type if earlier else "yarn" if "yarn" in types else types[0]
    kind, keys = given.rope_type or usual, given.model_dump(exclude_none=True)
    if kind == "longrope" and not (
        given.long_factor or (earlier and earlier.factor == given.factor)
    ):
        raise ConfigError(
            KEY, "needs short_factor and long_factor, since longrope stretches by those alone"
        )
    if given.factor < (least := earlier.factor if earlier else 1):
        raise ConfigError(
            f"{KEY}.factor",
            f"is {given.factor:g}, which would shorten the context: its {stored.context_length:,} "
            f"positions have the factor {least:g}",
        )
    if earlier and earlier.rope_type == kind:
        keys = earlier.as_dict() | keys
    elif ROPE_KEYS[kind]:
        original = earlier and earlier.original_max_position_embeddings
        keys.setdefault(
            "original_max_position_embeddings", original or round(stored.context_length / least)
        )
    try:
        scaling = RopeScalingConfig.model_validate(keys | {"rope_type": kind})
    except ValidationError as error:
        raise ConfigError(KEY, complaint_of(keys, error.errors()[0])) from None
    counts_unstretched = kind == "linear" and not stored.family.counts_scaled_positions
    factor = 1 if counts_unstretched else given.factor
    return scaling, round(stored.context_length * factor / least)
