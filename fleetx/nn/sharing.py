"""What a model computes of a batch: all its tokens, or those of shared prefixes only once.

Only the blocks see the tree. Losses get a hidden state for each of the batch's tokens.
"""

from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from fleetx import ops
from fleetx.data.batching import Unit
from fleetx.data.finetuning.packing import PackedBatch
from fleetx.data.finetuning.prefix_tree import PrefixTree, prefix_tree
from fleetx.distributed import mappings
from fleetx.distributed.balance import TokenSamples
from fleetx.distributed.mesh import Layout
from fleetx.nn.context import Batch, Context, Mixer, context_of
from fleetx.spec.transformer import TransformerSpec


class TreeContext(Context):
    """One row holds a tree's nodes. Each has its true position, and attends to its ancestors."""

    def __init__(self, batch: PackedBatch, tree: PrefixTree, mean_over: Unit) -> None:
        self._tree = ops.Tree(tree.starts, tree.parents)
        self._positions = batch.positions[tree.sources][None]
        # LongRoPE asks only on which side of its border a sequence ends, and those never share.
        examples = batch.examples[0]
        self._lasts = np.bincount(examples)[examples[tree.sources]][None] - 1
        size, counts = batch.unpadded_size, batch.counts(mean_over)
        padding = np.arange(size - tree.repeats, len(tree.sources))
        of_tokens = np.append(batch.samples[:size], np.full(len(padding), -1))
        nodes = np.append(tree.nodes[:size], padding)
        self._samples = TokenSamples(of_tokens, len(counts), counts, nodes)

    def positions(self, hidden: Tensor, layout: Layout) -> np.ndarray:
        return self._positions[mappings.token_places(hidden, layout)]

    def dropout_places(self, hidden: Tensor, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
        raise ValueError("each example has its own dropout masks, so none can share a prefix")

    def token_samples(self, batch: int, length: int, layout: Layout) -> TokenSamples:
        """A node counts once for each example that has it."""
        of_tokens, _, _, nodes = self._samples
        assert nodes is not None
        owners, rows = np.divmod(nodes, length)
        is_own = owners == layout.sep.rank
        return self._samples._replace(of_tokens=of_tokens[is_own], rows=rows[is_own])

    def mix(self, mixer: Mixer, x: Any) -> Any:
        return mixer.mix_tree(x, self._tree)


def tree_of(batch: Batch, spec: TransformerSpec) -> PrefixTree | None:
    if not isinstance(batch, PackedBatch):
        return None
    return prefix_tree(batch, spec.rope_scaling.border if spec.rope_scaling else None)


class ModelInput:
    """A batch as this rank's part of a model gets it."""

    tokens: np.ndarray  # [rows, length]
    context: Context

    def __init__(
        self, batch: Batch, tree: PrefixTree | None, layout: Layout, mean_over: Unit = "targets"
    ) -> None:
        self._layout, tokens = layout, batch.tokens
        self._ranks = layout.sep.size * (layout.mp.size if layout.sequence_parallel else 1)
        self._tree = tree.padded(self._ranks) if tree else None
        if self._tree is None:
            self.context = context_of(batch, mean_over)
        else:
            assert isinstance(batch, PackedBatch)
            self.context = TreeContext(batch, self._tree, mean_over)
            tokens = tokens[self._tree.sources]
        self.tokens = mappings.context_parallel_slice(np.atleast_2d(tokens), layout)

    def marked(self, places: np.ndarray) -> NDArray[np.bool_]:
        """In the shape of `tokens`: which stand for these places of a packed batch."""
        marks = np.zeros((1, self.tokens.size * self._layout.sep.size), bool)
        marks[0, places if self._tree is None else self._tree.nodes[places]] = True
        return mappings.context_parallel_slice(marks, self._layout)

    def sent(self, hidden: Tensor) -> Tensor:
        """For a pipeline's next stage, in the shape of the batch, which all of a step share."""
        if self._tree is None:
            return hidden
        missing = (len(self._tree.nodes) - len(self._tree.sources)) // self._ranks
        if not missing:
            return hidden
        return paddle.concat([hidden, paddle.zeros([1, missing, hidden.shape[2]], hidden.dtype)], 1)

    def received(self, hidden: Tensor | None) -> Tensor | None:
        """The inverse."""
        if self._tree is None or hidden is None:
            return hidden
        return hidden[:, : len(self._tree.sources) // self._ranks].contiguous()

    def of_each_token(self, hidden: Tensor) -> Tensor:
        """The last hidden states, as they would be if nothing were shared."""
        if self._tree is None:
            return hidden
        layout, sep = self._layout, self._layout.sep
        wanted = self._tree.nodes.reshape(sep.size, -1)  # by each context-parallel rank
        if layout.sequence_parallel:
            hidden = mappings.copy_to_tensor_parallel(hidden, layout)
            wanted = np.split(wanted, layout.mp.size, axis=1)[layout.mp.rank]
        if sep.size == 1:
            return ops.repeated_tokens(hidden, wanted[0])
        # Each rank also asks for every rank's first node, so no part of the all-to-all is empty.
        length = hidden.shape[1]
        asked = [np.union1d(nodes, length * np.arange(sep.size)) for nodes in wanted]
        sent = [nodes[nodes // length == sep.rank] % length for nodes in asked]
        received = np.bincount(asked[sep.rank] // length).tolist()
        rows = ops.repeated_tokens(hidden, np.concatenate(sent)).squeeze(0)
        rows = mappings.exchange_rows(rows, sep, [*map(len, sent)], received).unsqueeze(0)
        return ops.repeated_tokens(rows, asked[sep.rank].searchsorted(wanted[sep.rank]))
