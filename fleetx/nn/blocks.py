"""A stack of blocks, of which each pipeline stage builds and runs its own."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
from paddle import Tensor, nn

from fleetx import ops
from fleetx.common.errors import InputError
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.placement import mark_block
from fleetx.nn.context import WHOLE_ROWS, Context, block_context
from fleetx.nn.layer import Layer, all_replayable, mark_sequence_parallel, recomputed
from fleetx.ops.runtime import randomness

Named = Mapping[str, Tensor]


class LinkedBlock(Layer):
    """A block that takes or gives tensors beside the hidden states. `Blocks` carries them."""

    def __init__(self) -> None:
        super().__init__()
        self.reads: dict[str, str] = {}  # for keyword arguments of `forward`, the tensors' names
        self.writes: str | None = None  # the name of a tensor that it returns after the states
        self.adds_to_cache = True  # else a prefill needs it only for the tokens that give logits


class Blocks(Layer):
    """`build(index)` makes one block, which is then called as `block(x, context)`.

    Its input and output are [batch, positions, width]. Under sequence parallelism they hold only
    this rank's tokens.
    """

    def __init__(
        self,
        count: int,
        build: Callable[[int], nn.Layer],
        layout: Layout,
        recomputes_attention: bool = False,
    ) -> None:
        """With `recomputes_attention`, the blocks see to all recompute but `full` themselves."""
        if count < layout.chunk_count > 1:
            raise InputError(
                f"the pipeline has {layout.chunk_count} chunks, but the model only {count} blocks; "
                "lower Distributed.pp_degree or Model.virtual_pp_degree"
            )
        if layout.chunk_sizes and sum(layout.chunk_sizes) != count:
            raise InputError(
                f"Distributed.pp_layers lists {sum(layout.chunk_sizes)} blocks, but the model has "
                f"{count}"
            )
        super().__init__()
        self.layers = {chunk: layout.layers_of(chunk, count) for chunk in layout.own_chunks}
        self.layout, seed = layout, randomness.paddle_seed()
        self.chunks: dict[int, list[nn.Layer]] = {chunk: [] for chunk in layout.own_chunks}
        self._recomputed: set[nn.Layer] = set()
        for chunk, blocks in self.chunks.items():
            for index in self.layers[chunk]:
                # Stock layers' initial values must not depend on what else this stage has built.
                randomness.seed_paddle(seed, index)
                blocks.append(block := self.add_sublayer(str(index), build(index)))
                mark_block(block, chunk)
                granularity = layout.recompute_of(index)
                if granularity == "full" or (granularity and not recomputes_attention):
                    self._recomputed.add(block)
        self._last_readers = {
            chunk: {name: block for block in blocks for name in _links(block)[0].values()}
            for chunk, blocks in self.chunks.items()
        }
        self._tails = {chunk: _tail_of(blocks) for chunk, blocks in self.chunks.items()}
        randomness.seed_paddle(seed, count)
        mark_sequence_parallel(self, layout)

    def forward(
        self,
        x: Tensor,
        chunk: int = 0,
        context: Context = WHOLE_ROWS,
        places: np.ndarray | None = None,
        beside: Named | None = None,
    ) -> Tensor:
        """Runs one chunk. Without a pipeline, chunk 0 has all blocks.

        With `places`, the last block gets them as a third argument, and returns only those tokens.
        `beside` has tensors that blocks read, and that no block of this chunk writes.
        """
        is_plain = context is WHOLE_ROWS and places is None and not beside
        if self.training and is_plain and self._training_replay:
            return self._training_replay(x)
        return self._run(x, chunk, context, places, beside)

    def is_replayable(self) -> bool:
        return True

    def _run(
        self,
        x: Tensor,
        chunk: int = 0,
        context: Context = WHOLE_ROWS,
        places: np.ndarray | None = None,
        beside: Named | None = None,
    ) -> Tensor:
        token, blocks = block_context.set(context), self.chunks[chunk]
        named, is_narrowed = dict(beside or {}), False
        try:
            for block in blocks:
                if places is not None and block is self._tails[chunk] and context.narrow_to(places):
                    named = {name: _each_a_row(own, places) for name, own in named.items()}
                    x, places, is_narrowed = _each_a_row(x, places), None, True
                reads, writes = _links(block)
                taken = [self._take(named, name, chunk, block) for name in reads.values()]
                call = partial(_call, block, context, places if block is blocks[-1] else None)
                x = recomputed(call, x, *taken) if block in self._recomputed else call(x, *taken)
                if writes:
                    x, named[writes] = x
        finally:
            block_context.reset(token)
        return x.reshape([1, -1, x.shape[2]]) if is_narrowed else x

    def _take(self, named: dict[str, Tensor], name: str, chunk: int, block: nn.Layer) -> Tensor:
        """A tensor's last reader frees it. The others fork it, so that a kernel adds gradients."""
        if name not in named:
            raise InputError(f"a block reads {name}, which nothing before it in its chunk gives")
        if self._last_readers[chunk][name] is block:
            return named.pop(name)
        own, named[name] = ops.fork(named[name])
        return own

    @cached_property
    def _training_replay(self) -> ops.TrainingReplay | None:
        # Several ranks put hooks on the parameters, and recompute runs Python in backward.
        if self.layout.world.size > 1 or self.layout.recompute or not all_replayable(self):
            return None
        return ops.TrainingReplay(self._run, self.parameters())


def _tail_of(blocks: list[nn.Layer]) -> nn.Layer | None:
    """The block from which on none adds to a cache."""
    tail = None
    for block in reversed(blocks):
        if not isinstance(block, LinkedBlock) or block.adds_to_cache:
            break
        tail = block
    return tail


def _each_a_row(x: Tensor, places: np.ndarray) -> Tensor:
    """From [1, tokens, ...] to [places, 1, ...]."""
    return x[0].gather(ops.to_device(places)).unsqueeze(1)


def _links(block: nn.Layer) -> tuple[dict[str, str], str | None]:
    return (block.reads, block.writes) if isinstance(block, LinkedBlock) else ({}, None)


def _call(
    block: nn.Layer, context: Context, places: np.ndarray | None, x: Tensor, *taken: Tensor
) -> Any:
    named = dict(zip(block.reads, taken, strict=True)) if taken else {}
    return block(x, context, **named) if places is None else block(x, context, places, **named)
