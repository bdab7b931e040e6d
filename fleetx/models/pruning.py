"""`Compress.Prune`. As in PaddleFleetX, the `Model` keys describe the model before it is pruned."""

from contextlib import suppress

from fleetx.checkpoint.manifest import setting_of
from fleetx.checkpoint.pruned import by_magnitude, pruned
from fleetx.checkpoint.source import Pretrained
from fleetx.common.errors import InputError
from fleetx.config import Config
from fleetx.config.compress_section import PruneConfig
from fleetx.spec.pruning import narrowed, without_share
from fleetx.spec.transformer import TransformerSpec

_POWERS = {"l1_norm": 1, "l2_norm": 2}
_HEAD_KEYS = "num_attention_heads", "num_key_value_heads", "num_global_key_value_heads"
_SIZE_KEYS = [f"Model.{key}" for key in (*_HEAD_KEYS, "ffn_hidden_size")]


def before_pruning(config: Config, spec: TransformerSpec, location: str) -> TransformerSpec:
    """The sizes that stored weights once had, if `Compress.Prune` has been applied to them."""
    if not (rule := config.pruning):
        return spec
    model = config.model
    if (earlier := setting_of(location, "Compress.Prune") or {}).get("enable"):
        if earlier["ratio"] != rule.ratio:
            raise InputError(
                f"Compress.Prune.ratio is {rule.ratio:g}, but {location} was pruned by "
                f"{earlier['ratio']:g}; restore that, or prune it further with `fleetx prune`"
            )
        model = as_pruned_in(config, location).model
    key_heads = max(model.num_attention_heads * spec.key_value_heads // spec.num_attention_heads, 1)
    with suppress(InputError):  # the keys may describe quite another model
        whole = narrowed(spec, model.inner_size, key_heads, spec.hidden_size)
        if _sizes(without_share(whole, rule.ratio)) == _sizes(spec):
            return whole
    return spec


def as_pruned_in(config: Config, checkpoint: str) -> Config:
    """With the keys by which that checkpoint's run pruned its base, if it did."""
    if not (rule := setting_of(checkpoint, "Compress.Prune") or {}).get("enable"):
        return config
    keys = {key: setting_of(checkpoint, key) for key in _SIZE_KEYS}
    return config.updated(keys | {"Compress.Prune": PruneConfig(**rule)})


def pruned_for(config: Config, stored: Pretrained) -> Pretrained:
    """Weights that still have the sizes of the keys are pruned as they are read."""
    model, rule = config.model, config.pruning
    if not rule or _sizes(stored.spec) != (model.num_attention_heads, model.inner_size):
        return stored
    ranking = by_magnitude(stored, _POWERS[rule.criterion])
    return pruned(stored, without_share(stored.spec, rule.ratio), ranking)


def _sizes(spec: TransformerSpec) -> tuple[int, int]:
    return spec.num_attention_heads, spec.ffn_hidden_size
