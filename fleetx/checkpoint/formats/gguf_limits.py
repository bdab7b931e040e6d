"""Whether llama.cpp computes what a model does. Much that we can vary is fixed in its code."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from fleetx.checkpoint.source import Pretrained
from fleetx.common.errors import InputError
from fleetx.spec.block import MoeSpec
from fleetx.spec.families.llama_cpp import LlamaCpp
from fleetx.spec.recurrent import DELTA_EPSILON
from fleetx.spec.rope import RopeScaling, RopeSpec
from fleetx.spec.transformer import TransformerSpec

# The options that every architecture takes, or for which there is a check of its own below.
_GENERAL = {"num_key_value_heads", "norm_epsilon", "tie_word_embeddings", "activation"}
_GENERAL |= {"rope_theta", "rope_scaling", "query_pre_attn_scalar"}
_GENERAL |= {"sliding_window", "full_attention_layers"}
_GENERAL |= {"num_experts", "top_k", "dense_ffn_hidden_size"}
# llama.cpp's keys for the options that are a count, in each architecture that has them.
COUNTS = {
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "linear_key_head_dim": "ssm.state_size",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "conv_kernel_size": "shortconv.l_cache",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
}
_GENERAL |= {*COUNTS, "linear_attention_layers", "conv_layers"}
_PLAIN_ROUTER = MoeSpec(0, 0, norm_topk_prob=True)
_MOST = 512  # blocks, and experts


def architecture_for(model: Pretrained) -> LlamaCpp:
    spec, usual = model.spec, model.spec.family.llama_cpp
    for theirs in (usual, usual.otherwise):
        if theirs and not any(_lacking(model, theirs)):
            return theirs
    raise InputError(
        f"llama.cpp's {usual.architecture} cannot have {' or '.join(_lacking(model, usual))}; "
        f"convert it to {'fleetx' if spec.moe and not spec.family.moe else 'hf'}"
    )


def differences(spec: TransformerSpec, theirs: LlamaCpp) -> Iterator[str]:
    """Those that published models have, so that a user may want the file all the same."""
    if (length := context_length(spec, theirs)) < spec.context_length:
        yield (
            f"llama.cpp has no sliding window for {spec.family.title}, so the context would be "
            f"cut from {spec.context_length:,} tokens to the window's {length:,}"
        )
    if spec.linear_attention_layers and spec.norm_epsilon != DELTA_EPSILON:
        yield (
            f"llama.cpp would normalize linear attention's queries and keys with the norm_epsilon "
            f"{spec.norm_epsilon:g} in place of {DELTA_EPSILON:g}"
        )
    if not (rope := spec.rope) or not (scaling := rope.scaling):
        return
    if needs_rope_table(rope) and not theirs.has_rope_table:
        yield (
            "llama.cpp rounds the ends of YaRN's ramp although rope_scaling has truncate false, "
            "so some channels would turn at another speed"
        )
    if scaling.short_factor != scaling.long_factor:
        yield (
            "llama.cpp chooses LongRoPE's factors by the size of its context, so with -c above "
            f"{scaling.original_max_position_embeddings:,} shorter texts would get long_factor too"
        )


def unadaptable(spec: TransformerSpec, theirs: LlamaCpp) -> tuple[str, ...]:
    """LoRA's targets. Some versions leave an expert's scale out of the adapter's part."""
    has_scales = spec.moe and spec.moe.stands_beside_mlp
    return (*theirs.cannot_adapt, "linear2") if has_scales else theirs.cannot_adapt


def context_length(spec: TransformerSpec, theirs: LlamaCpp) -> int:
    """Within its window, a model computes the same without it."""
    is_cut = window_period(spec) != 1 and not theirs.has_windows
    return min(spec.context_length, (is_cut and spec.sliding_window) or spec.context_length)


def window_period(spec: TransformerSpec) -> int | None:
    return _period([spec.window_of(index) is None for index in range(spec.num_layers)])


def attention_period(spec: TransformerSpec) -> int | None:
    return _period([index not in spec.linear_attention_layers for index in range(spec.num_layers)])


def _period(is_full: list[bool]) -> int | None:
    """The last of every so many blocks has full attention. None if they follow no such rule."""
    period = [*is_full, True].index(True) + 1
    is_regular = all(full == (number % period == 0) for number, full in enumerate(is_full, 1))
    return period if is_regular else None


def needs_rope_table(rope: RopeSpec) -> bool:
    """Whether the frequencies are none that llama.cpp derives from a type and a factor."""
    if not (scaling := rope.scaling) or scaling.rope_type != "yarn":
        return bool(scaling and scaling.rope_type == "llama3")
    usual = RopeScaling("yarn", scaling.factor, scaling.original_max_position_embeddings)
    return not np.array_equal(rope.frequencies(), replace(rope, scaling=usual).frequencies())


def _lacking(model: Pretrained, theirs: LlamaCpp) -> Iterator[str]:
    spec, family = model.spec, model.spec.family
    if model.classes:
        yield "a classifier's head"
    if spec.moe and not family.moe:
        yield "experts"
    if max(spec.num_layers, *spec.expert_counts, 0) > _MOST:
        yield f"more than {_MOST} blocks or experts"
    if (usual := family.options.get("activation")) and spec.activation != usual.default:
        yield f"the activation {spec.activation}"
    if theirs.has_windows:
        yield from _lacking_windows(spec, theirs)
    yield from _lacking_mixers(spec)
    yield from _lacking_options(spec, theirs)
    if (rope := spec.rope) and rope.scaling:
        yield from _lacking_scaling(spec, rope, rope.scaling, theirs)


def _lacking_windows(spec: TransformerSpec, theirs: LlamaCpp) -> Iterator[str]:
    if (period := window_period(spec)) is None and not theirs.lists_windows:
        yield "full_attention_layers other than the last of every so many blocks"
    elif period == spec.num_layers + 1:  # it aborts unless there are blocks of both kinds
        yield "a sliding_window in every block"
    elif period == 1 and theirs.lists_windows:
        yield "full attention in every block"
    elif theirs.needs_window and spec.num_layers == 1:
        yield "a single block"


def _lacking_mixers(spec: TransformerSpec) -> Iterator[str]:
    if len(spec.linear_attention_layers + spec.conv_layers) == spec.num_layers:
        yield "a model without an attention block"
    elif attention_period(spec) is None:
        yield "linear_attention_layers other than all but the last of every so many blocks"
    own, sources = spec.first_reusing_layer, spec.key_sources.items()
    if any(own < 2 or source != own - (2 if window else 1) for window, source in sources):
        yield "num_kv_shared_layers unless they follow a block with a window and one without"


def _lacking_options(spec: TransformerSpec, theirs: LlamaCpp) -> Iterator[str]:
    for key, value, off in _options(spec):
        is_free = key in _GENERAL or key in theirs.takes or key in theirs.numbers
        if is_free and key not in theirs.fixed:
            continue
        only = theirs.fixed.get(key, off)
        only = only(spec) if callable(only) else only
        if value == only:
            continue
        if only or value is False:
            yield f"{key} {json.dumps(value)} in place of {json.dumps(only)}"
        else:
            yield key


def _options(spec: TransformerSpec) -> Iterator[tuple[str, Any, Any]]:
    """Each that the family can vary, with its value and the value that turns it off."""
    unused = {"head_dim": spec.num_attention_heads * spec.head_size == spec.hidden_size}
    unused["sliding_rope_theta"] = window_period(spec) == 1
    for key in spec.family.options:
        if not unused.get(key):
            yield key, getattr(spec, key), getattr(TransformerSpec, key)
    for key in spec.family.moe_keys if spec.moe else ():
        yield key, getattr(spec.moe, key), getattr(_PLAIN_ROUTER, key)


def _lacking_scaling(
    spec: TransformerSpec, rope: RopeSpec, scaling: RopeScaling, theirs: LlamaCpp
) -> Iterator[str]:
    kind = scaling.rope_type
    has = {"linear": True, "yarn": True}
    has |= {"llama3": theirs.has_rope_table, "longrope": theirs.has_longrope}
    if not has.get(kind):
        yield f"the rope_scaling {kind}"
    if kind != "yarn":
        return
    truncated = replace(rope, scaling=replace(scaling, truncate=True))
    if needs_rope_table(truncated) and not theirs.has_rope_table:
        yield "YaRN with a beta_fast or beta_slow of its own"
    # Its one factor may also reach the blocks that are not scaled.
    has_unscaled = spec.sliding_rope_theta and window_period(spec) != 1
    if has_unscaled and not math.isclose(scaling.amplitude, scaling.sharpening(1), rel_tol=1e-6):
        yield "YaRN with an attention_factor of its own beside sliding windows"
