"""RoPE's scaling in a GGUF file, which has keys for some types and tables for others."""

import math
from collections.abc import Mapping

import numpy as np

from fleetx.checkpoint.formats.arrays import Array, read_floats
from fleetx.checkpoint.formats.gguf_tensors import LONG_FACTORS, ROPE_TABLE, SHORT_FACTORS, STILL
from fleetx.common.errors import InputError
from fleetx.common.gguf_header import Keys
from fleetx.spec.families import Json
from fleetx.spec.rope import RopeScaling, RopeSpec

_ORIGINAL = "original_max_position_embeddings"
_TYPE, _FACTOR, _AMPLITUDE = (f"rope.scaling.{x}" for x in ("type", "factor", "attn_factor"))
_LLAMA3_LENGTH = 8192  # the converter stores only the table that it gives


def read_scaling(keys: Keys, tensors: Mapping[str, Array], ours: Json, size: int) -> Json | None:
    """`Model.rope_scaling`. `ours` has the keys that are known so far, and `size` channels turn."""
    length = ours["max_position_embeddings"]
    original = keys.get("rope.scaling.original_context_length", int, 0)
    kind = keys.get(_TYPE, str, "linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise keys.refusal(_TYPE)
    factor = keys.get(_FACTOR, float, 0) or keys.get("rope.scale_linear", float, 0)
    factor = 1.0 if kind == "none" else factor or 1.0
    amplitude = keys.get(_AMPLITUDE, float, 1.0)
    names = (name for name in (ROPE_TABLE, SHORT_FACTORS, LONG_FACTORS) if name in tensors)
    tables = {name: _table(keys, name, tensors[name], size) for name in names}
    if tables and factor != 1:
        raise keys.refusal(_FACTOR, f"the file also has {min(tables)}")
    if divisors := tables.get(ROPE_TABLE):
        llama3 = {"rope_type": "llama3", "factor": max(divisors)}
        llama3[_ORIGINAL] = original or _LLAMA3_LENGTH
        if amplitude == 1 and _gives(llama3, divisors, RopeSpec(size, ours["rope_theta"])):
            return llama3
        return _longrope(divisors, divisors, length, length, amplitude)  # it can have any table
    if len(tables) == 1:
        raise InputError(f"{keys.path} needs both {SHORT_FACTORS} and {LONG_FACTORS}")
    if tables:
        short, long = tables[SHORT_FACTORS], tables[LONG_FACTORS]
        return _longrope(short, long, original or length, length, amplitude)
    if kind == "yarn":
        return _yarn(keys, factor, original or length, amplitude, "kv_lora_rank" in ours)
    if amplitude != 1:
        raise keys.refusal(_AMPLITUDE, "it needs the type yarn or longrope")
    return None if factor == 1 else {"rope_type": "linear", "factor": factor}


def count_turned(keys: Keys, tensors: Mapping[str, Array], size: int) -> int:
    """The channels that turn under proportional RoPE, whose table stops the slower pairs."""
    if ROPE_TABLE not in tensors:
        raise InputError(f"{keys.path} lacks the tensor {ROPE_TABLE}")
    divisors = _table(keys, ROPE_TABLE, tensors[ROPE_TABLE], size)
    pairs = divisors.count(1)
    if any(divisor < STILL for divisor in divisors[pairs:]):
        raise InputError(f"{keys.path}: {ROPE_TABLE} must hold only ones, and then {STILL:g}")
    return 2 * pairs


def _table(keys: Keys, name: str, array: Array, size: int) -> list[float]:
    values = read_floats(array, ()) if array.shape == (size // 2,) else np.zeros(1)
    if not (np.isfinite(values) & (values > 0)).all():
        raise InputError(f"{keys.path}: {name} must hold {size // 2} positive numbers")
    return [float(str(value)) for value in values]  # their shortest spelling


def _gives(scaling: Json, divisors: list[float], plain: RopeSpec) -> bool:
    scaled = RopeSpec(plain.size, plain.theta, RopeScaling(**scaling))
    with np.errstate(all="ignore"):  # the keys are checked later
        return np.allclose(plain.frequencies() / scaled.frequencies(), divisors, rtol=1e-5)


def _longrope(
    short: list[float], long: list[float], original: int, length: int, amplitude: float
) -> Json:
    scaling: Json = {"rope_type": "longrope", "factor": length / original, _ORIGINAL: original}
    if not math.isclose(amplitude, RopeScaling(**scaling).amplitude, rel_tol=1e-6):
        scaling["attention_factor"] = amplitude
    return scaling | {"short_factor": short, "long_factor": long}


def _yarn(keys: Keys, factor: float, original: int, amplitude: float, is_latent: bool) -> Json:
    scaling: Json = {"rope_type": "yarn", "factor": factor, _ORIGINAL: original}
    usual = RopeScaling(**scaling).amplitude
    if keys.get(key := "rope.scaling.yarn_ext_factor", float, 1.0) != 1:
        raise keys.refusal(key, "it must be 1")
    if is_latent:
        if keys.get(key := "rope.scaling.yarn_log_multiplier", float, 0.0) != 0.1:
            raise keys.refusal(key, "it must be 0.1")
        scaling |= {"mscale": 1.0, "mscale_all_dim": 1.0}
    if (own := keys.get("rope.scaling.yarn_attn_factor", float, None)) or amplitude != 1:
        scaling["attention_factor"] = (own or (1 if is_latent else usual)) * amplitude
    for key, kind in (("beta_fast", float), ("beta_slow", float), ("truncate", bool)):
        if (value := keys.get(f"rope.scaling.yarn_{key}", kind, None)) is not None:
            scaling[key] = value
    return scaling
