"""How activations move between ranks, each move with its counterpart in backward.

Hidden states are [batch, positions, width]. Under context parallelism a rank has one slice of the
positions. Under sequence parallelism, outside the tensor-parallel regions, it has one consecutive
part of the micro-batch's tokens, in the shape [batch, positions / mp, width].
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from fleetx.common.errors import InputError
from fleetx.distributed.collectives import Group, Pending
from fleetx.distributed.mesh import Layout
from fleetx.ops.runtime.differentiable import Function, Paired
from fleetx.ops.runtime.operand import Operand, tensor_of


def with_backward(x: Tensor, forward: Function, backward: Function) -> Tensor:
    # A new view, since Paddle mistakes a returned input for an in-place op.
    return Paired.apply(x, lambda x: forward(x.detach()).unsqueeze(0).squeeze(0), backward)


def _identity(x: Tensor) -> Tensor:
    return x


def _all_reduce(group: Group, x: Tensor) -> Tensor:
    return group.all_reduce(x.contiguous())  # in place: partial sums have no other reader


def _all_gather_tokens(group: Group, x: Tensor) -> Tensor:
    return group.all_gather(x).reshape([x.shape[0], -1, x.shape[2]])


def _by_rank(group: Group, x: Tensor) -> Tensor:
    return x.reshape([group.size, x.shape[0], -1, x.shape[2]])


def _reduce_scatter_tokens(group: Group, x: Tensor) -> Tensor:
    return group.reduce_scatter(_by_rank(group, x))


def _own_tokens(group: Group, x: Tensor) -> Tensor:
    return _by_rank(group, x)[group.rank].clone()


class _InputGradient:
    """The sum of a column-parallel input's gradient, which the op that makes it may start early."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._pending = layout, list[Pending]()

    def start(self, gradient: Tensor) -> None:
        mp, gradient = self._layout.mp, gradient.contiguous()
        if self._layout.sequence_parallel:
            by_rank = _by_rank(mp, gradient)
            own = paddle.empty(by_rank.shape[1:], gradient.dtype)
            self._pending.append(mp.start_reduce_scatter(own, by_rank))
        else:
            self._pending.append(mp.start_all_reduce(gradient))

    def finish(self, gradient: Tensor) -> Tensor:
        if self._pending:
            return self._pending.pop()()
        reduce = _reduce_scatter_tokens if self._layout.sequence_parallel else _all_reduce
        return reduce(self._layout.mp, gradient)


def column_parallel_input(
    x: Tensor | Operand, layout: Layout, has_one_use: bool = False
) -> Tensor | Operand:
    """Gives every tensor-parallel rank the whole input of column-parallel matmuls.

    If just one op reads the result, the gradient's collective overlaps that op's weight gradient.
    """
    if layout.mp.size == 1:
        return x
    x, gradient = Operand.of(x), _InputGradient(layout)
    if layout.sequence_parallel:
        gather = partial(_all_gather_tokens, layout.mp)
        tokens = with_backward(x.tensor, gather, gradient.finish)
        whole = Operand(tokens, own_tokens=x.tensor.detach(), gather=gather)
    else:
        whole = Operand(with_backward(x.tensor, _identity, gradient.finish), x.rounded)
    return replace(whole, start_reduction=gradient.start) if has_one_use else whole


def copy_to_tensor_parallel(x: Tensor | Operand, layout: Layout) -> Tensor:
    """The same for any other ops."""
    return tensor_of(column_parallel_input(x, layout))


def reduce_from_tensor_parallel(x: Tensor, layout: Layout) -> Tensor:
    """Adds up the ranks' partial results of a row-parallel matmul."""
    mp = layout.mp
    if layout.sequence_parallel:
        return with_backward(
            x, partial(_reduce_scatter_tokens, mp), partial(_all_gather_tokens, mp)
        )
    return x if mp.size == 1 else with_backward(x, partial(_all_reduce, mp), _identity)


def scatter_to_sequence_parallel(x: Tensor, layout: Layout) -> Tensor:
    """Keeps this rank's tokens of hidden states that all tensor-parallel ranks computed alike."""
    if not layout.sequence_parallel:
        return x
    if x.shape[1] % layout.mp.size:
        raise InputError(
            f"Model.sequence_parallel needs mp_degree {layout.mp.size} to divide the "
            f"{x.shape[1]} positions of a sample"
        )
    return with_backward(x, partial(_own_tokens, layout.mp), partial(_all_gather_tokens, layout.mp))


def gather_from_sequence_parallel(x: Tensor, layout: Layout) -> Tensor:
    """Gives all tokens to every tensor-parallel rank, for layers that all of them compute alike."""
    if not layout.sequence_parallel:
        return x
    return with_backward(x, partial(_all_gather_tokens, layout.mp), partial(_own_tokens, layout.mp))


def reduce_over_model(x: Tensor, layout: Layout) -> Tensor:
    """All-reduces over the tensor- and context-parallel ranks.

    The former all compute the same loss from the result. The latter each compute a part of it.
    """
    if layout.mp.size > 1:
        x = with_backward(x, partial(_all_reduce, layout.mp), _identity)
    return reduce_over_context(x, layout)


def reduce_over_context(x: Tensor, layout: Layout) -> Tensor:
    """The same over only the context-parallel ranks."""
    sep = partial(_all_reduce, layout.sep)
    return x if layout.sep.size == 1 else with_backward(x, sep, sep)


def average(x: Tensor, group: Group) -> Tensor:
    """The mean of the ranks' terms, from which each then computes its own part of the loss."""

    def mean(term: Tensor) -> Tensor:
        return _all_reduce(group, term / group.size)

    return with_backward(x, mean, mean)


def stack_ranks(x: Tensor, group: Group) -> Tensor:
    """All-gathers along a new first axis, for a computation that all ranks then repeat alike."""
    if group.size == 1:
        return x.unsqueeze(0)
    return with_backward(x, group.all_gather, lambda gradient: gradient[group.rank].clone())


def context_parallel_slice(x: NDArray[Any], layout: Layout) -> NDArray[Any]:
    """This rank's positions of x[batch, positions]."""
    length = x.shape[1] // layout.sep.size
    return x[:, layout.sep.rank * length : (layout.sep.rank + 1) * length]


def _heads_by_rank(qkv: Tensor, ranks: int) -> Tensor:
    """[batch, positions, key heads, group + 2, dim] to [ranks, batch, positions, own heads, ...].

    Ranks whose queries share a key head each get its key and value.
    """
    batch, length, key_heads, members, dim = qkv.shape
    if (copies := ranks // math.gcd(ranks, key_heads)) > 1:
        *queries, shared = qkv.split([(members - 2) // copies] * copies + [2], axis=3)
        qkv = paddle.concat([part for own in queries for part in (own, shared)], axis=3)
    by_rank = qkv.reshape([batch, length, ranks, -1]).transpose([2, 0, 1, 3])
    return by_rank.reshape([ranks, batch, length, key_heads * copies // ranks, -1, dim])


def reduce_scatter_heads(qkv: Tensor, mp: Group) -> Tensor:
    """Adds up the ranks' terms of all heads, and leaves each rank its own heads."""
    return with_backward(_heads_by_rank(qkv, mp.size), mp.reduce_scatter, mp.all_gather)


def ulysses_scatter_heads(qkv: Tensor, sep: Group) -> Tensor:
    """From a rank's positions of all heads to all positions of its heads."""
    return qkv if sep.size == 1 else _all_positions(_heads_by_rank(qkv, sep.size), sep)


def ulysses_scatter(x: Tensor, axis: int, sep: Group) -> Tensor:
    """The same for any x[batch, positions, ...] whose heads lie along `axis`, and divide evenly."""
    if sep.size == 1:
        return x
    own = [size // sep.size if n == axis else size for n, size in enumerate(x.shape)]
    by_rank = x.reshape([math.prod(own[:axis]), sep.size, -1]).transpose([1, 0, 2])
    return _all_positions(by_rank.reshape([sep.size, *own]), sep)


def _all_positions(by_rank: Tensor, sep: Group) -> Tensor:
    received = with_backward(by_rank, sep.all_to_all, sep.all_to_all)
    _, batch, length, *head = received.shape
    return received.flatten(3).transpose([1, 0, 2, 3]).reshape([batch, sep.size * length, *head])


def ulysses_gather_heads(x: Tensor | Operand, sep: Group) -> Tensor | Operand:
    """[batch, positions, width / sep] to [batch, positions / sep, width]."""
    if sep.size == 1:
        return x
    batch, _, width = x.shape
    by_rank = tensor_of(x).reshape([batch, sep.size, -1, width]).transpose([1, 0, 2, 3])
    received = with_backward(by_rank, sep.all_to_all, sep.all_to_all)
    return received.transpose([1, 2, 0, 3]).flatten(2)


def exchange_rows(rows: Tensor, group: Group, sent: list[int], received: list[int]) -> Tensor:
    """An uneven all-to-all, as for expert parallelism. Rank r gets the next `sent[r]` rows."""
    there = partial(group.all_to_all, sent=sent, received=received)
    return with_backward(rows, there, partial(group.all_to_all, sent=received, received=sent))


def token_places(hidden: Tensor, layout: Layout) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For each token of `hidden`, its row in the whole micro-batch and its place in that row."""
    batch, length, _ = hidden.shape
    tokens = np.arange(batch * length).reshape(batch, length)
    if layout.sequence_parallel:
        tokens, length = tokens + layout.mp.rank * tokens.size, length * layout.mp.size
    return tokens // length, tokens % length + layout.sep.rank * length
