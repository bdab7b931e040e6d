"""The ways in which config.json says which blocks differ."""

from collections.abc import Callable

from fleetx.common.errors import InputError
from fleetx.spec.families.family import Json, Setting, Spelling

FULL, SLIDING = "full_attention", "sliding_attention"


def every(period: int) -> Callable[[int], range]:
    """A default that lists the last of every `period` blocks."""
    return lambda layers: range(period - 1, layers, period)


def between(period: int, layers: int) -> list[int]:
    """All but the last of every `period` blocks."""
    return [index for index in range(layers) if (index + 1) % period]


def recurrent_layers(period: int) -> Callable[[int], list[int]]:
    """A hybrid's default. The last of every `period` blocks has attention, or the last of fewer."""
    return lambda layers: between(min(period, layers), layers)


def count(config: Json, key: str, default: int, least: int = 0) -> int:
    value = default if config.get(key) is None else config[key]
    if type(value) is not int or value < least:
        raise InputError(f"{key} is {value!r}, but should be a count")
    return value


def windows(
    slides: Callable[[Json, int], bool], switch: str | None = None, overrules: bool = False
) -> Spelling:
    """`layer_types`. In older files `slides` tells a block's type.

    `switch` turns windows on. Unless it `overrules` the list, the two must agree.
    """

    def read(config: Json, layers: int) -> Json:
        is_on = not switch or config.get(switch)
        window = is_on and config.get("sliding_window", 4096)
        if (kinds := config.get("layer_types")) is None:
            kinds = [SLIDING if slides(config, n) and is_on else FULL for n in range(layers)]
        if not isinstance(kinds, list) or kinds.count(FULL) + kinds.count(SLIDING) != layers:
            raise InputError(f"layer_types needs {FULL} or {SLIDING} for each layer")
        if SLIDING in kinds and not (is_on or overrules):
            raise InputError(f"layer_types has {SLIDING}, but {switch} is not true")
        if not window or SLIDING not in kinds:
            return {"sliding_window": None, "full_attention_layers": None}
        full = [index for index, kind in enumerate(kinds) if kind == FULL]
        return {"sliding_window": window, "full_attention_layers": full}

    def write(keys: Json) -> Json:
        is_on, full = keys["sliding_window"] != -1, keys["full_attention_layers"] or ()
        kinds = [SLIDING if is_on and n not in full else FULL for n in range(keys["num_layers"])]
        if switch:
            return {"layer_types": kinds, switch: is_on}
        # Without a switch, transformers needs a window even where no block has it.
        return {"layer_types": kinds} | ({} if is_on else {"sliding_window": ...})

    return Spelling(read, write)


def periodic_windows(key: str, default: int) -> Spelling:
    """Older readers know only `key`, the distance between the blocks without a window."""
    listed = windows(lambda config, index: (index + 1) % count(config, key, default, 1) > 0)

    def write(keys: Json) -> Json:
        kinds = (theirs := listed.write(keys))["layer_types"]
        period = kinds.index(FULL) + 1 if FULL in kinds else max(default, len(kinds) + 1)
        full = [index for index, kind in enumerate(kinds) if kind == FULL]
        return theirs | ({key: period} if full == list(every(period)(len(kinds))) else {})

    return Spelling(listed.read, write)


def listed_types(config: Json, layers: int, kind: str) -> list[int] | None:
    """A hybrid's blocks of this kind, if `layer_types` is there. The others have attention."""
    if (kinds := config.get("layer_types")) is None:
        return None
    known = kind, FULL, "attention"  # the last is an older name
    if not isinstance(kinds, list) or [x in known for x in kinds] != [True] * layers:
        raise InputError(f"layer_types needs {FULL} or {kind} for each layer")
    return [index for index, own in enumerate(kinds) if own == kind]


def layer_types(listed: list[int] | None, layers: int, kind: str) -> list[str]:
    return [kind if index in (listed or ()) else FULL for index in range(layers)]


def window_options(window: int | None, period: int | None = None) -> dict[str, Setting]:
    return {
        "sliding_window": Setting("sliding_window", window),
        "full_attention_layers": Setting("layer_types", period and every(period)),
    }


def dense_layers(
    read_list: Callable[[Json, int], list[int]],
    write_list: Callable[[list[int], int], Json],
    size: int,
) -> Spelling:
    """The blocks of an MoE that have an MLP. `size` is transformers' default for its width."""

    def read(config: Json, layers: int) -> Json:
        dense, width = read_list(config, layers), config.get("intermediate_size") or size
        return {"mlp_only_layers": dense, "dense_ffn_hidden_size": width if dense else None}

    def write(keys: Json) -> Json:
        dense, layers = keys["mlp_only_layers"] or [], keys["num_layers"]
        if read_list(theirs := write_list(dense, layers), layers) != dense:
            raise InputError(f"{' and '.join(theirs)} cannot express the mlp_only_layers {dense}")
        return theirs | {"intermediate_size": keys["dense_ffn_hidden_size"] or ...}

    return Spelling(read, write)


def dense_options(first: int = 0, key: str = "mlp_only_layers") -> dict[str, Setting]:
    """By default so many first blocks have an MLP, but never the last."""
    default = (lambda layers: range(min(first, layers - 1))) if first else None
    return {
        "mlp_only_layers": Setting(key, default),
        "dense_ffn_hidden_size": Setting("intermediate_size"),
    }


def first_dense(first: int, size: int, key: str = "first_k_dense_replace") -> Spelling:
    return dense_layers(
        lambda config, layers: list(range(min(count(config, key, first), layers))),
        lambda dense, _: {key: len(dense)},
        size,
    )
