"""A context tells the layers how a micro-batch's tokens form sequences.

It knows no mixer's maths: it calls the mixer's method for its own form of sequences. Those of
training are here and in sharing.py, and the caches of decoding are in inference/cache/.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import numpy as np
from paddle import Tensor, nn

from fleetx import ops
from fleetx.data.batching import Unit
from fleetx.data.finetuning.packing import PackedBatch
from fleetx.data.pretraining.windows import TokenBatch
from fleetx.distributed import mappings
from fleetx.distributed.balance import TokenSamples
from fleetx.distributed.mesh import Layout

Batch = TokenBatch | PackedBatch


@runtime_checkable
class Mixer(Protocol):
    """A layer in which tokens see each other, with a state for each token.

    Only the mixer reads its `x` and its state.
    """

    layer_name: str  # in the model; a cache keeps the state by it
    state_shape: tuple[int, int, int]  # of a token on this rank: heads, parts, and a part's size

    def mix_rows(self, x: Any) -> Any:
        """Each row is one sequence, from its start."""

    def mix_packed(self, x: Any, context: "PackedContext") -> Any: ...

    def mix_tree(self, x: Any, tree: ops.Tree) -> Any:
        """One row, in which a token follows its ancestors. There is no dropout."""

    def mix_paged(self, x: Any, store: Tensor, pages: ops.Pages) -> Tensor:
        """`store` is [slots, *state_shape]. It writes the new tokens' slots, and reads all."""

    def mix_dense(self, x: Any, context: "DenseContext") -> Tensor: ...


@runtime_checkable
class RecurrentMixer(Protocol):
    """The same with one state for a whole sequence, which starts as zeros."""

    layer_name: str
    state_shapes: Sequence[tuple[int, ...]]  # of its float32 parts, for a sequence on this rank

    def mix_segments(self, x: Any, tree: ops.Tree | None) -> Any:
        """The tree counts the tokens through the batch. Without one, each row is a sequence."""

    def mix_from_slots(self, x: Any, stores: Sequence[Tensor], carry: ops.Carry) -> Tensor:
        """Each store is [slots, *a part's shape]."""

    def mix_from_state(
        self, x: Any, state: Sequence[Tensor] | None, real: Tensor | None
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """In stock ops. Each row continues from `state`, whose parts are [rows, *shape].

        `real[rows, tokens]` is 0 for padding. It also returns the state after the last real tokens.
        """


def mixers_of(model: nn.Layer) -> list[Mixer]:
    """One for each state, since a mixer that reads an earlier one's has that one's name."""
    firsts: dict[str, Mixer] = {}
    for layer in model.sublayers():
        if isinstance(layer, Mixer):
            firsts.setdefault(layer.layer_name, layer)
    return [*firsts.values()]


def recurrent_mixers_of(model: nn.Layer) -> list[RecurrentMixer]:
    return [layer for layer in model.sublayers() if isinstance(layer, RecurrentMixer)]


class Context:
    """Each row of the batch is one sequence, from its start."""

    _positions: Any = None
    _lasts: Any = None
    _tree: Any = None

    def positions(self, hidden: Tensor, layout: Layout) -> Any:
        """Each token's position in its sequence."""
        if self._positions is None:
            return mappings.token_places(hidden, layout)[1]
        return self._positions

    def dropout_places(self, hidden: Tensor, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
        """Each token's sample within the micro-batch, and its place in that sample."""
        return mappings.token_places(hidden, layout)

    def token_samples(self, batch: int, length: int, layout: Layout) -> TokenSamples:
        """For the tokens of a tensor-parallel region."""
        return TokenSamples(np.arange(batch).repeat(length), batch)

    def rotary_positions(self) -> Any:
        """The positions of all tokens that a mixer gets, or None if each row starts at 0."""
        return self._positions

    def last_positions(self) -> Any:
        """For the same tokens or for their rows, the last position that their sequence has so far.

        None if each sequence fills its row.
        """
        return self._lasts

    def mix(self, mixer: Mixer, x: Any) -> Any:
        return mixer.mix_rows(x)

    def recur(self, mixer: RecurrentMixer, x: Any) -> Any:
        return mixer.mix_segments(x, self._tree)

    def narrow_to(self, places: np.ndarray) -> bool:
        """Whether the rest of this pass may take only these tokens, each as a row of its own.

        It is asked before mixers that add nothing to the state, and only a cache can agree.
        """
        return False


WHOLE_ROWS = Context()
# That of the running block, for layers that are not given it.
block_context = ContextVar("context", default=WHOLE_ROWS)


class PaddedRows(Context):
    """Each row is one sequence, and then padding."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self._lasts = np.array(lengths, np.int64)[:, None] - 1


class PackedContext(Context):
    """Rows hold sequences end to end. Each has its own positions, and attends only to itself."""

    def __init__(
        self,
        positions: np.ndarray,
        samples: np.ndarray,
        offsets: np.ndarray,
        targets: np.ndarray | None = None,
    ) -> None:
        """Three are [batch, length]: a token's position, its sample, and its place in that."""
        self._positions, self._targets = positions, targets
        self.samples, self.offsets = samples, offsets
        self.starts = np.append(np.flatnonzero(positions == 0), positions.size)

    def positions(self, hidden: Tensor, layout: Layout) -> np.ndarray:
        return self._positions[mappings.token_places(hidden, layout)]

    @cached_property
    def _lasts(self) -> np.ndarray:
        lengths = np.diff(self.starts)
        return np.repeat(lengths - 1, lengths).reshape(self._positions.shape)

    @cached_property
    def _tree(self) -> ops.Tree:
        return ops.Tree(self.starts, np.full(len(self.starts) - 1, -1))

    def token_samples(self, batch: int, length: int, layout: Layout) -> TokenSamples:
        is_padding = (self.samples == 0) & (self.offsets == 0)  # it repeats the first token
        is_padding[0, 0] = False
        own = mappings.context_parallel_slice(np.where(is_padding, -1, self.samples), layout)
        return TokenSamples(own.ravel(), self.samples.max() + 1, self._targets)

    def dropout_places(self, hidden: Tensor, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
        places = mappings.token_places(hidden, layout)
        return self.samples[places], self.offsets[places]

    def mix(self, mixer: Mixer, x: Any) -> Any:
        return mixer.mix_packed(x, self)


class DenseContext(Context):
    """Each row continues one sequence, whose earlier tokens' state stock ops can read."""

    _places: Tensor  # [rows or 1, tokens]: the position of each token of that state
    _biases: dict[int | None, Tensor]  # of this pass, by window

    def mix(self, mixer: Mixer, x: Any) -> Tensor:
        return mixer.mix_dense(x, self)

    def recur(self, mixer: RecurrentMixer, x: Any) -> Tensor:
        """It calls `mix_from_state`, and keeps the state."""
        raise NotImplementedError

    def extended(self, layer_name: str, new: Sequence[Tensor]) -> Sequence[Tensor] | None:
        """Adds the parts of the new tokens' state, each [rows, heads, tokens, size].

        Returns those of all tokens, or None if the rows start with these.
        """
        raise NotImplementedError

    def known(self, layer_name: str, new: Sequence[Tensor]) -> Sequence[Tensor] | None:
        """What `extended` returned in this pass, for a later mixer that reads the same state."""
        raise NotImplementedError

    def bias(self, window: int | None) -> Tensor:
        if window not in self._biases:
            self._biases[window] = ops.window_bias(self._positions, self._places, window)
        return self._biases[window]


def context_of(batch: Batch, mean_over: Unit = "targets") -> Context:
    """An MoE's balance loss weighs each sample by what it adds to the loss's count."""
    if isinstance(batch, PackedBatch):
        places = batch.positions[None], batch.samples[None], batch.offsets[None]
        return PackedContext(*places, batch.counts(mean_over))
    counts = None if mean_over == "targets" else batch.counts(mean_over)
    if batch.starts is None and counts is None:
        return WHOLE_ROWS
    samples, offsets = np.meshgrid(*map(np.arange, batch.tokens.shape), indexing="ij")
    firsts = np.where(False if batch.starts is None else batch.starts, offsets, 0)  # of documents
    return PackedContext(offsets - np.maximum.accumulate(firsts, 1), samples, offsets, counts)
