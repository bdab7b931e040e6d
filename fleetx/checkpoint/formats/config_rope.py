"""RoPE in config.json.

transformers 4 has `rope_theta` and `rope_scaling`. Version 5 has all of it in `rope_parameters`,
and there by the type of layer if the blocks with a window have a RoPE of their own.
"""

from fleetx.common.errors import InputError
from fleetx.spec.families import Family, Json, Setting
from fleetx.spec.families.spellings import FULL, SLIDING
from fleetx.spec.rope import ROPE_KEYS
from fleetx.spec.transformer import TransformerSpec

_SCALING, _PARAMETERS = "rope_scaling", "rope_parameters"
_SHARE, _ORIGINAL = "partial_rotary_factor", "original_max_position_embeddings"
_LOCAL, _PROPORTIONAL = "sliding_rope_theta", "proportional"


def read_rope(config: Json, family: Family, positions: int) -> Json:
    """Our keys."""
    name = _SCALING if config.get(_SCALING) else _PARAMETERS
    options = {}
    if local := family.options.get(_LOCAL):
        given, options[_LOCAL] = _by_type_of_layer(config, local)
        if family.proportional_rope:
            return options | _proportional(config, given, family, positions)
    else:
        given = _object(name, config.get(name) or family.assumed.get(name))
        given |= {_ORIGINAL: config[_ORIGINAL]} if config.get(_ORIGINAL) else {}
    if any(isinstance(value, dict) for value in given.values()):
        raise InputError(f"{name} is given by the type of layer, which is not supported")
    options["rope_theta"] = given.get("rope_theta", config.get("rope_theta"))
    share = given.get(_SHARE, config.get(_SHARE))
    if _SHARE in family.options:
        options[_SHARE] = 1.0 if share is None and _SHARE in config else share
    elif share not in (1.0, None):
        raise InputError(
            f"{_SHARE} {share!r} is not supported; for {family.title} it must be 1.0 or absent"
        )
    return options | {_SCALING: _scaling(name, given, family, positions)}


def _by_type_of_layer(config: Json, local: Setting) -> tuple[Json, object]:
    """The parameters of the blocks without a window, and the others' base."""
    by_type = _object(_PARAMETERS, config.get(_PARAMETERS))
    if other := next((key for key in by_type if key not in (FULL, SLIDING)), None):
        raise InputError(f"{_PARAMETERS} has {other}, but only {FULL} and {SLIDING} belong there")
    full, sliding = (_object(f"{_PARAMETERS}.{x}", by_type.get(x)) for x in (FULL, SLIDING))
    if _type_of(sliding) != "default" or sliding.get(_SHARE, 1) != 1:
        raise InputError(f"{_PARAMETERS}.{SLIDING} may have only a rope_theta of its own")
    scaling = _object(_SCALING, config.get(_SCALING))
    # transformers 4 follows these two, and version 5 ignores them.
    if "type" in scaling and "rope_type" not in scaling:
        raise InputError(f"{_SCALING} has type, which must be spelt rope_type for this family")
    if (full | scaling).get("truncate") is False:
        raise InputError("truncate False is not supported for this family's YaRN")
    older = None if local.theirs == _PARAMETERS else config.get(local.theirs)
    return full | scaling, sliding.get("rope_theta", older)


def _proportional(config: Json, given: Json, family: Family, positions: int) -> Json:
    """Its factor is a linear scaling. The other types are its cases in which all pairs turn."""
    name = f"{_PARAMETERS}.{FULL}"
    if config.get(_SCALING):
        raise InputError(f"{_SCALING} is not supported for {family.title}; use {name}")
    if not given:
        return {"rope_theta": None, _SHARE: None, _SCALING: None}
    share, kind = given.get(_SHARE, 1.0), _type_of(given)
    if kind == _PROPORTIONAL:
        given = given | {"rope_type": "default" if given.get("factor", 1) == 1 else "linear"}
    elif share != 1:
        raise InputError(f"{name} has a {_SHARE}, which needs the type {_PROPORTIONAL}")
    scaling = _scaling(name, given, family, positions)
    return {"rope_theta": given.get("rope_theta"), _SHARE: share, _SCALING: scaling}


def _scaling(name: str, given: Json, family: Family, positions: int) -> Json | None:
    if (theirs := _type_of(given)) == "default":
        return None
    if not (kind := family.rope_types.get(theirs)):
        raise InputError(
            f"{name} has the type {theirs!r}, which is not supported; the supported types are "
            + ", ".join(family.rope_types)
        )
    keys = ["factor", *ROPE_KEYS[kind]]
    if "kv_lora_rank" in family.options and given.get("mscale_all_dim"):
        keys.append("mscale_all_dim")  # latent attention follows it under any scaling
    original = given.setdefault(_ORIGINAL, positions)
    if kind in ("yarn", "longrope") and type(original) is int and original > 0:
        given.setdefault("factor", positions / original)
    return {"rope_type": kind} | {key: given[key] for key in keys if key in given}


def _type_of(parameters: Json) -> str:
    return str(parameters.get("rope_type", parameters.get("type", "default")))


def _object(name: str, given: object) -> Json:
    """A null stands for the default, except where transformers takes it for false."""
    if not isinstance(given := given or {}, dict):
        raise InputError(f"{name} is {given!r}, but should be an object")
    values = {key: value for key, value in given.items() if value is not None}
    return ({"truncate": False} if "truncate" in given else {}) | values


def rope_config(spec: TransformerSpec) -> Json:
    """What goes beyond one key for each of ours. A key that is `...` is left out."""
    config: Json = {}
    scaling = spec.rope_scaling.as_dict() if spec.rope_scaling else {}
    if scaling.get("rope_type") == "llama3":  # these have no defaults
        scaling = config[_SCALING] = {"low_freq_factor": 1.0, "high_freq_factor": 4.0} | scaling
    local = spec.family.options.get(_LOCAL)
    if local and local.theirs == _PARAMETERS:  # version 4 has no key for it
        plain = {"rope_type": "default", "rope_theta": spec.sliding_rope_theta}
        by_type = {FULL: plain | {"rope_theta": spec.rope_theta} | scaling, SLIDING: plain}
        config[_PARAMETERS] = ... if spec.sliding_rope_theta == local.default else by_type
        if spec.family.proportional_rope:
            by_type[FULL] |= {"rope_type": _PROPORTIONAL, _SHARE: spec.partial_rotary_factor}
            return {_PARAMETERS: by_type, "rope_theta": ..., _SHARE: ..., _SCALING: ...}
    return config
