"""A smaller model as a source of weights. Its tensors are cut as they are read."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np

from fleetx.checkpoint.formats.foreign import cut
from fleetx.checkpoint.source import Computed, Pretrained, read_shard
from fleetx.distributed.parameters.shard import Shard
from fleetx.spec.model import with_companions
from fleetx.spec.tensor import Axis, TensorSpec
from fleetx.spec.transformer import WORDS, TransformerSpec


@dataclass(frozen=True)
class Ranking:
    # For an axis and a block, a score for each of what the axis counts. The highest stay.
    scores: Callable[[Axis, int], np.ndarray]
    # By the names of norms' weights, the mean square of what each of those gives the norm.
    energies: Mapping[str, np.ndarray] = field(default_factory=dict)


def pruned(
    model: Pretrained, spec: TransformerSpec, ranking: Ranking, blocks: Sequence[int] | None = None
) -> Pretrained:
    """With the sizes of `spec`, whose blocks are the original's `blocks`, or else all."""
    own = _Cut(model, spec, ranking, range(spec.num_layers) if blocks is None else blocks)
    shapes = replace(spec, num_classes=model.classes or None).shapes()
    weights = Computed(model.weights.location, shapes, own.read)
    dtypes = () if model.adapter else model.dtypes  # its update would not survive in those
    unfit: dict[str, Any] = dict.fromkeys(["adapter", "unmerged", "weight_type", "towers"])
    return replace(model, weights=weights, spec=spec, dtypes=dtypes, **unfit)


def by_magnitude(model: Pretrained, power: int) -> Ranking:
    """Heads and MLP channels, by the L1 or L2 norm of the weights that compute them."""

    def scores(axis: Axis, block: int) -> np.ndarray:
        matrices = (x for x in model.spec.block_tensors(block).values() if x.is_block_matrix)
        own = (x for x in matrices if axis in x.axes and not x.is_row_parallel)
        count = count_of(model.spec, axis, block)
        sums = [power_sums(model, x, axis, power).reshape(count, -1).sum(1) for x in own]
        return np.asarray(np.sum(sums, 0))

    return Ranking(scores)


def power_sums(model: Pretrained, tensor: TensorSpec, axis: Axis, power: int) -> np.ndarray:
    """For each place along the axis, the sum of |weight| ** power."""
    along = tensor.axes.index(axis)
    others = tuple(n for n in range(len(tensor.shape)) if n != along)
    slices = (
        read_shard(model.weights, x) for x in cut(Shard.whole(tensor.name, tensor.shape), along)
    )
    return np.concatenate([(abs(x) ** power).sum(others, np.float64) for x in slices])


def count_of(spec: TransformerSpec, axis: Axis, block: int) -> int:
    if axis == "mixer":
        return spec.block_spec(block).mixer.key_value_heads
    if axis == "mlp":
        return spec.block_tensors(block)["linear2"].shape[0]
    return spec.hidden_size if axis == "width" else spec.num_layers


class _Cut:
    def __init__(
        self, model: Pretrained, spec: TransformerSpec, ranking: Ranking, blocks: Sequence[int]
    ) -> None:
        self._source, self._old, self._new = model.weights, model.spec, spec
        self._ranking, self._blocks, self._best = ranking, blocks, cache(self._find_best)
        old = model.spec
        pairs = [(old.embedding_tensors(), spec.embedding_tensors(), 0)]
        pairs += [(old.block_tensors(x), spec.block_tensors(n), x) for n, x in enumerate(blocks)]
        pairs += [(old.head_tensors(), spec.head_tensors(), 0)]
        self._origins = {
            after.name: (before, block)
            for *both, block in pairs
            for before, after in zip(*map(with_companions, both), strict=True)
        }

    def read(self, shard: Shard) -> np.ndarray:
        if shard.name not in self._origins:  # a classifier's head
            return self._source.read(shard)
        tensor, block = self._origins[shard.name]
        kept = [self._kept(tensor, block, *each) for each in enumerate(shard.global_shape)]
        wanted = [places[own] for places, own in zip(kept, shard.slices, strict=True)]
        starts = tuple(int(x[0]) for x in wanted)
        lengths = tuple(int(x[-1] - x[0]) + 1 for x in wanted)
        values = read_shard(self._source, Shard(tensor.name, tensor.shape, starts, lengths))
        for axis, places in enumerate(wanted):
            if len(places) < lengths[axis]:
                values = values[(slice(None),) * axis + (places - places[0],)]
        gain = self._gain(tensor, kept[0])
        return values if gain == 1 else values * np.float32(gain)

    def _kept(self, tensor: TensorSpec, block: int, number: int, length: int) -> np.ndarray:
        """The places along one axis that stay, in order."""
        places = np.arange(whole := tensor.shape[number])
        if length == whole:
            return places
        axis = tensor.axes[number]
        assert axis
        count = count_of(self._old, axis, block)
        best = self._best(axis, 0 if axis == "width" else block, count * length // whole)
        return places.reshape(count, -1)[best].ravel()

    def _find_best(self, axis: Axis, block: int, count: int) -> np.ndarray:
        if axis == "blocks":
            return np.array(self._blocks)
        together = self._sharing_keys(block) if axis == "mixer" else [block]
        scores = np.sum([self._ranking.scores(axis, x) for x in together], 0)
        return np.sort(np.argsort(-scores, kind="stable")[:count])

    def _sharing_keys(self, block: int) -> list[int]:
        """Blocks that attend with one block's keys and values must keep the same heads."""

        def source_of(index: int) -> int:
            source = getattr(self._old.block_spec(index).mixer, "source", None)
            return index if source is None else source

        return [x for x in self._blocks if source_of(x) == source_of(block)]

    def _gain(self, tensor: TensorSpec, kept: np.ndarray) -> float:
        """The factor with which the channels that stay keep their values."""
        old, gain = self._old, 1.0
        # A norm divides by the root mean square of its input, which those channels now have alone.
        if (energies := self._ranking.energies.get(tensor.name)) is not None and energies.any():
            each = energies.repeat(tensor.size // len(energies))
            gain = math.sqrt(each[kept].mean() / each.mean())
        scale = old.embedding_scale / self._new.embedding_scale
        if tensor.name == WORDS:
            return scale
        is_before_them = old.tie_word_embeddings and tensor == old.head_tensors()["norm"]
        return gain / scale if is_before_them else gain
