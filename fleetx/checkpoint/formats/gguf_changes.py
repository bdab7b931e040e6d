"""Changes to tensors that make up for what llama.cpp computes in another way."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fleetx.checkpoint.formats.gguf_metadata import latent_score_scale
from fleetx.common.quantized import BLOCK, BLOCK_BYTES
from fleetx.spec.attention import AttentionSpec, LatentAttentionSpec
from fleetx.spec.families.llama_cpp import LlamaCpp
from fleetx.spec.recurrent import DeltaRuleSpec
from fleetx.spec.rope import RopeSpec
from fleetx.spec.transformer import TransformerSpec

Function = Callable[[np.ndarray], np.ndarray]
_EACH_ROW = np.arange(1)


class Change(NamedTuple):
    """Row i of each head becomes that head's row order[i], times gains[i].

    Where a method has a `weight_type`, the values are blocks of that type, whose levels stay.
    """

    order: np.ndarray = _EACH_ROW
    gains: np.ndarray | None = None
    inputs: np.ndarray | None = None  # column j becomes column inputs[j]
    functions: tuple[Function, ...] = ()  # one for a vector's values, and then its inverse

    def inverse(self) -> "Change":
        order = np.argsort(self.order)
        gains = None if self.gains is None else 1 / self.gains[order]
        inputs = None if self.inputs is None else np.argsort(self.inputs)
        return Change(order, gains, inputs, self.functions[::-1])

    @property
    def keeps_values(self) -> bool:
        return self.gains is None and not self.functions

    @property
    def keeps_blocks(self) -> bool:
        """Whether the inputs move only in whole blocks of a quantized row."""
        if self.inputs is None:
            return True
        firsts = self.inputs[::BLOCK, None]
        return np.array_equal(self.inputs, (firsts // BLOCK * BLOCK + np.arange(BLOCK)).ravel())

    def origins(self, rows: np.ndarray) -> np.ndarray:
        within = rows % len(self.order)
        return np.asarray(rows - within + self.order[within])

    def of_rows(self, values: np.ndarray, rows: np.ndarray, weight_type: str = "") -> np.ndarray:
        """From the values at the `origins` of these rows to their own."""
        if self.functions:
            with np.errstate(all="ignore"):  # the check for finite weights follows
                values = self.functions[0](values)
        if weight_type:
            return self._of_blocks(values, rows, weight_type)
        if self.inputs is not None:
            values = values[:, self.inputs]
        if self.gains is not None:
            values = values * self._gains_of(rows).reshape(-1, *[1] * (values.ndim - 1))
        return values

    def applied(self, values: np.ndarray, weight_type: str = "") -> np.ndarray:
        rows = np.arange(len(values))
        return self.of_rows(values[self.origins(rows)], rows, weight_type)

    def _of_blocks(self, values: np.ndarray, rows: np.ndarray, weight_type: str) -> np.ndarray:
        blocks = values.reshape(len(rows), -1, BLOCK_BYTES[weight_type])
        if self.inputs is not None:
            blocks = blocks.take(self.inputs[::BLOCK] // BLOCK, 1)
        if self.gains is not None:
            blocks = blocks.copy()
            blocks[..., :2].view(np.float16)[..., 0] *= self._gains_of(rows)[:, None]
        return blocks.reshape(values.shape)

    def _gains_of(self, rows: np.ndarray) -> np.ndarray:
        assert self.gains is not None
        return np.asarray(self.gains[rows % len(self.order)], np.float32)


def changes_for(spec: TransformerSpec, theirs: LlamaCpp) -> dict[str, Change]:
    """From our values to theirs, by the tensors' names. A model may lack the biases among them."""
    changes: dict[str, Change] = {}
    for index in range(spec.num_layers):
        mixer, own = spec.block_spec(index).mixer, {}
        if isinstance(mixer, DeltaRuleSpec):
            own = _of_delta_rule(mixer, theirs)
        elif isinstance(mixer, LatentAttentionSpec):
            own = _by_tensor(_of_latent(mixer, spec.norm_epsilon, theirs))
        elif isinstance(mixer, AttentionSpec) and mixer.rope:
            own = _by_tensor(_of_attention(mixer, mixer.rope, theirs.score_scale(spec), theirs))
        changes |= {f"blk.{index}.{name}": change for name, change in own.items()}
    return changes


def _by_tensor(layers: dict[str, Change]) -> dict[str, Change]:
    """Of the attention layers that do change."""
    changes: dict[str, Change] = {}
    for layer, (order, gains, *_) in layers.items():
        if gains is not None and np.allclose(gains, 1, rtol=1e-7, atol=0):
            gains = None
        if gains is not None or (order != np.arange(len(order))).any():
            changes |= {f"attn_{layer}.{kind}": Change(order, gains) for kind in ("weight", "bias")}
    return changes


def _of_delta_rule(mixer: DeltaRuleSpec, theirs: LlamaCpp) -> dict[str, Change]:
    rates = Change(functions=(lambda log: -np.exp(log), lambda rate: np.log(-rate)))
    if not theirs.tiles_value_heads or 1 in (mixer.group, mixer.key_value_heads):
        return {"ssm_a": rates}
    heads = np.arange(mixer.heads).reshape(-1, mixer.group).T.ravel()
    values = np.arange(mixer.inner_size).reshape(mixer.heads, -1)[heads].ravel()
    first = mixer.channels - mixer.inner_size  # after the queries and keys
    channels = np.concatenate([np.arange(first), first + values])
    return {
        **dict.fromkeys(("attn_qkv.weight", "ssm_conv1d.weight"), Change(channels)),
        **dict.fromkeys(("ssm_beta.weight", "ssm_alpha.weight", "ssm_dt.bias"), Change(heads)),
        "ssm_a": rates._replace(order=heads),
        "attn_gate.weight": Change(values),
        "ssm_out.weight": Change(inputs=values),
    }


def _of_attention(
    mixer: AttentionSpec, rope: RopeSpec, their_scale: float, theirs: LlamaCpp
) -> dict[str, Change]:
    order = _their_order(rope, mixer.head_size, 0, theirs)
    gains = np.full(len(order), rope.gain**2 / math.sqrt(mixer.head_size) / their_scale)
    layers = ("q", "k", "q_norm", "k_norm") if mixer.qk_norm else ("q", "k")
    scaled = "q_norm" if mixer.qk_norm else "q"
    return dict.fromkeys(layers, Change(order)) | {scaled: Change(order, gains)}


def _of_latent(mixer: LatentAttentionSpec, epsilon: float, theirs: LlamaCpp) -> dict[str, Change]:
    rope, plain = mixer.rope, mixer.own_key_size
    gains = np.repeat([1, rope.amplitude**2], [plain, rope.size])
    queries = Change(
        _their_order(rope, mixer.head_size, plain, theirs),
        gains * mixer.scale / latent_score_scale(mixer),
    )
    # It has one epsilon for all norms. A larger one does the same to a larger input.
    growth = math.sqrt(epsilon / mixer.norm.epsilon)
    latent = Change(
        _their_order(rope, mixer.rank + rope.size, mixer.rank, theirs),
        np.repeat([growth, 1], [mixer.rank, rope.size]),
    )
    if not mixer.query_rank:
        return {"q": queries, "kv_a_mqa": latent}
    return {"q_a": Change(gains=np.array([growth])), "q_b": queries, "kv_a_mqa": latent}


def _their_order(rope: RopeSpec, size: int, first: int, theirs: LlamaCpp) -> np.ndarray:
    """Of a head's channels, so that its RoPE pairs those that ours does. They turn from `first`."""
    order = np.arange(size)
    if rope.interleaved != theirs.rotates_neighbours:
        turned = order[first : first + rope.size]
        turned[:] = turned.reshape((-1, 2) if rope.interleaved else (2, -1)).T.flatten()
    return order
