"""A model's tensors in a GGUF file. They make up for what llama.cpp computes in another way."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from fleetx.checkpoint.formats import foreign
from fleetx.checkpoint.formats.foreign import Unread
from fleetx.checkpoint.formats.gguf_limits import needs_rope_table
from fleetx.checkpoint.formats.gguf_metadata import latent_score_scale
from fleetx.checkpoint.source import Pretrained
from fleetx.spec.attention import AttentionSpec, LatentAttentionSpec
from fleetx.spec.families import Naming
from fleetx.spec.families.llama_cpp import GGUF_LAYERS, LlamaCpp
from fleetx.spec.families.naming import MATRICES
from fleetx.spec.rope import RopeSpec
from fleetx.spec.transformer import TransformerSpec

Arrays = dict[str, Unread]  # a matrix is [outputs, inputs]


def tensors(model: Pretrained, theirs: LlamaCpp) -> Arrays:
    spec = model.spec
    arrays = foreign.to_arrays(model, Naming({**GGUF_LAYERS, **theirs.layers}, MATRICES))
    for index in range(spec.num_layers):
        mixer, prefix = spec.block_spec(index).mixer, f"blk.{index}.attn_"
        if isinstance(mixer, LatentAttentionSpec):
            _adapt_latent(arrays, prefix, mixer, spec.norm_epsilon, theirs)
        elif isinstance(mixer, AttentionSpec):
            _adapt_attention(arrays, prefix, mixer, theirs.score_scale(spec), theirs)
        if theirs.needs_output_bias:
            arrays.setdefault(f"{prefix}output.bias", _vector(np.zeros(spec.hidden_size)))
    if theirs.needs_head:
        arrays.setdefault("output.weight", arrays["token_embd.weight"])
    return arrays | _rope_tables(spec, theirs)


def _adapt_attention(
    arrays: Arrays, prefix: str, mixer: AttentionSpec, their_scale: float, theirs: LlamaCpp
) -> None:
    if not (rope := mixer.rope):
        return
    order = _their_order(rope, mixer.head_size, 0, theirs)
    for layer in ("q", "k", "q_norm", "k_norm") if mixer.qk_norm else ("q", "k"):
        _reorder(arrays, prefix + layer, order)
    gain = rope.gain**2 / math.sqrt(mixer.head_size) / their_scale
    _scale(arrays, prefix + ("q_norm" if mixer.qk_norm else "q"), np.array([gain]))


def _adapt_latent(
    arrays: Arrays, prefix: str, mixer: LatentAttentionSpec, epsilon: float, theirs: LlamaCpp
) -> None:
    rope, plain = mixer.rope, mixer.head_size - mixer.rope.size
    queries, latent = prefix + ("q_b" if mixer.query_rank else "q"), f"{prefix}kv_a_mqa"
    _reorder(arrays, queries, _their_order(rope, mixer.head_size, plain, theirs))
    _reorder(arrays, latent, _their_order(rope, mixer.rank + rope.size, mixer.rank, theirs))
    gains = np.repeat([1, rope.amplitude**2], [plain, rope.size])
    _scale(arrays, queries, gains * mixer.scale / latent_score_scale(mixer))

    # It has one epsilon for all norms. A larger one does the same to a larger input.
    growth = math.sqrt(epsilon / mixer.norm.epsilon)
    _scale(arrays, latent, np.repeat([growth, 1], [mixer.rank, rope.size]))
    if mixer.query_rank:
        _scale(arrays, f"{prefix}q_a", np.array([growth]))

    # It moves the keys' expansion to the queries, and expands the values after attention.
    both, heads, rank = arrays.pop(f"{prefix}kv_b.weight"), mixer.heads, mixer.rank
    arrays[f"{prefix}k_b.weight"] = Unread(
        (heads, rank, plain),
        lambda: both.read().reshape(heads, -1, rank)[:, :plain].swapaxes(1, 2).copy(),
    )
    arrays[f"{prefix}v_b.weight"] = Unread(
        (heads, mixer.value_size, rank),
        lambda: both.read().reshape(heads, -1, rank)[:, plain:].copy(),
    )


def _their_order(rope: RopeSpec, size: int, first: int, theirs: LlamaCpp) -> np.ndarray:
    """Of a head's channels, so that its RoPE pairs those that ours does. They turn from `first`."""
    order = np.arange(size)
    if rope.interleaved != theirs.rotates_neighbours:
        turned = order[first : first + rope.size]
        turned[:] = turned.reshape((-1, 2) if rope.interleaved else (2, -1)).T.flatten()
    return order


def _reorder(arrays: Arrays, layer: str, order: np.ndarray) -> None:
    if (order != np.arange(len(order))).any():
        _change_heads(arrays, layer, len(order), lambda heads: heads[:, order])


def _scale(arrays: Arrays, layer: str, gains: np.ndarray) -> None:
    """There is one gain for each channel of a head, or one for all."""
    if not np.allclose(gains, 1, rtol=1e-7, atol=0):
        column = gains.astype(np.float32)[:, None]
        _change_heads(arrays, layer, len(gains), lambda heads: heads * column)


def _change_heads(
    arrays: Arrays, layer: str, size: int, change: Callable[[np.ndarray], np.ndarray]
) -> None:
    """`change` gets the weight, and then any bias, as [heads, size, inputs]."""

    def changed(array: Unread) -> np.ndarray:
        heads = array.read().reshape(array.shape[0] // size, size, -1)
        return np.ascontiguousarray(change(heads)).reshape(array.shape)

    weight, bias = f"{layer}.weight", f"{layer}.bias"
    for name in (weight, bias) if bias in arrays else (weight,):
        arrays[name] = Unread(arrays[name].shape, partial(changed, arrays[name]))


def _rope_tables(spec: TransformerSpec, theirs: LlamaCpp) -> Arrays:
    """They divide each pair's frequency."""
    if not (rope := spec.rope) or not (scaling := rope.scaling):
        return {}
    if scaling.rope_type == "longrope":
        return {
            "rope_factors_short.weight": _vector(np.array(scaling.short_factor)),
            "rope_factors_long.weight": _vector(np.array(scaling.long_factor)),
        }
    if needs_rope_table(rope) and theirs.has_rope_table:
        divisors = replace(rope, scaling=None).frequencies() / rope.frequencies()
        return {"rope_freqs.weight": _vector(divisors)}
    return {}


def _vector(values: np.ndarray) -> Unread:
    return Unread(values.shape, lambda: values.astype(np.float32))
