"""Applies a function to whole matrices of which the ranks hold pieces, once in the job.

Each matrix has one owner. An all-to-all brings it the pieces, and another takes the result to all
that hold one. That happens in rounds, which bounds the buffers.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from fleetx.distributed.collectives import Group
from fleetx.distributed.parameters.shard import Shard

_ROUND_VALUES = 1 << 23  # of each owner


class _Piece(NamedTuple):
    matrix: int
    shard: Shard
    is_source: bool  # of the ranks that hold it, this one sends it
    holder: int = 0  # on the holding rank, the number of the tensor that it lies in


class WholeMatrices:
    def __init__(
        self,
        matrices: Sequence[Shard],
        own: Mapping[int, Shard],
        group: Group,
        cost: Callable[[int, int], int],
    ) -> None:
        """`matrices` is equal on all ranks of the group. `own` has this rank's numbered tensors."""
        self._matrices, self._own, self._group = matrices, own, group
        owners, rounds = _spread([_sides(x) for x in matrices], group.size, cost)
        by_name = defaultdict(list)
        for number, matrix in enumerate(matrices):
            by_name[matrix.name].append(number)
        held: list[list[_Piece]] = [[] for _ in range(group.size)]  # by owner
        for holder, shard in own.items():
            for number in by_name[shard.name]:
                if (piece := matrices[number].overlap(shard)).size:
                    held[owners[number]].append(_Piece(number, piece, True, holder))

        told = self._trade([[n for x in pieces for n in _as_numbers(x)] for pieces in held])
        owned, seen = [self._from_numbers(numbers) for numbers in told], set()  # by holding rank
        for rank in np.roll(range(group.size), -group.rank):  # its own copies go first
            owned[rank] = [x._replace(is_source=x.shard not in seen) for x in owned[rank]]
            seen |= {x.shard for x in owned[rank]}
        answers = self._trade([[x.is_source for x in pieces] for pieces in owned])
        held = [
            [x._replace(is_source=bool(flag)) for x, flag in zip(pieces, flags, strict=True)]
            for pieces, flags in zip(held, answers, strict=True)
        ]
        self._plans = [
            [[[x for x in own if rounds[x.matrix] == n] for own in side] for side in (held, owned)]
            for n in range(max(rounds, default=-1) + 1)
        ]

    def transform(self, tensors: Sequence[Tensor], function: Callable[[Tensor], Tensor]) -> None:
        """In place. `function` maps a stack of matrices of one shape to another."""
        own = {n: _array(tensors[n]).reshape(shard.shape) for n, shard in self._own.items()}

        def in_own(piece: _Piece) -> Any:
            return own[piece.holder], piece.shard.within(self._own[piece.holder])

        for held, owned in self._plans:
            by_shape = defaultdict(list)
            for number in sorted({x.matrix for pieces in owned for x in pieces}):
                by_shape[_sides(self._matrices[number])].append(number)
            stacks = {x: paddle.empty([len(n), *x], "float32") for x, n in by_shape.items()}
            sources = ([[x for x in own if x.is_source] for own in side] for side in (held, owned))
            self._move(next(sources), in_own, next(sources), self._finder(by_shape, stacks))
            stacks = {shape: function(stack) for shape, stack in stacks.items()}
            self._move(owned, self._finder(by_shape, stacks), held, in_own)

    def _finder(
        self, numbers: Mapping[Any, list[int]], stacks: Mapping[Any, Tensor]
    ) -> Callable[[_Piece], Any]:
        arrays = {}
        for shape, stack in stacks.items():
            values = _array(stack)
            for place, number in enumerate(numbers[shape]):
                arrays[number] = values[place].reshape(self._matrices[number].shape)
        return lambda x: (arrays[x.matrix], x.shard.within(self._matrices[x.matrix]))

    def _move(
        self,
        outgoing: list[list[_Piece]],
        source: Callable[[_Piece], Any],
        incoming: list[list[_Piece]],
        target: Callable[[_Piece], Any],
    ) -> None:
        """The two functions give a piece's array and its index in that."""
        rank = self._group.rank
        for piece, its_place in zip(outgoing[rank], incoming[rank], strict=True):
            (origin, index), (array, place) = source(piece), target(its_place)
            array[place] = origin[index]
        if self._group.size == 1:
            return
        (sent, reads), (received, writes) = (_laid_out(x, rank) for x in (outgoing, incoming))
        flat = _array(buffer := paddle.empty([sum(sent)], "float32"))
        for piece, span in reads:
            origin, index = source(piece)
            flat[span] = origin[index].reshape([-1])
        flat = _array(self._group.all_to_all(buffer, sent, received))
        for piece, span in writes:
            array, place = target(piece)
            array[place] = flat[span].reshape(piece.shard.shape)

    def _trade(self, outgoing: list[list[int]]) -> list[list[int]]:
        """A list of numbers for each rank, and one from each."""
        sent = [len(numbers) + 1 for numbers in outgoing]
        received = self._group.all_to_all(paddle.to_tensor(sent, "int64")).tolist()
        flat = paddle.to_tensor([int(n) for own in outgoing for n in (0, *own)], "int64")
        flat = self._group.all_to_all(flat, sent, received).numpy()
        return [part[1:].tolist() for part in np.split(flat, np.cumsum(received)[:-1])]

    def _from_numbers(self, numbers: list[int]) -> list[_Piece]:
        pieces, rest = [], iter(numbers)
        for number in rest:
            matrix = self._matrices[number]
            offset, shape = (tuple(next(rest) for _ in matrix.shape) for _ in range(2))
            pieces.append(_Piece(number, replace(matrix, offset=offset, shape=shape), True))
        return pieces


def _as_numbers(piece: _Piece) -> tuple[int, ...]:
    return piece.matrix, *piece.shard.offset, *piece.shard.shape


def _sides(matrix: Shard) -> tuple[int, int]:
    return matrix.shape[0], matrix.size // matrix.shape[0]


def _spread(
    shapes: list[tuple[int, int]], ranks: int, cost: Callable[[int, int], int]
) -> tuple[list[int], list[int]]:
    """Each one's owner and round. From the dearest down, it goes to the rank with least to do."""
    owners, rounds = [0] * len(shapes), [0] * len(shapes)
    loads = [(0, rank, 0, 0) for rank in range(ranks)]  # with its round, and the values in that
    for number in sorted(range(len(shapes)), key=lambda n: -cost(*shapes[n])):
        load, rank, round_, filled = heapq.heappop(loads)
        size = shapes[number][0] * shapes[number][1]
        if filled and filled + size > _ROUND_VALUES:
            round_, filled = round_ + 1, 0
        owners[number], rounds[number] = rank, round_
        heapq.heappush(loads, (load + cost(*shapes[number]), rank, round_, filled + size))
    return owners, rounds


def _laid_out(
    by_rank: list[list[_Piece]], own_rank: int
) -> tuple[list[int], list[tuple[_Piece, slice]]]:
    """Each rank's count of values in a buffer, with a spare one, and each piece's place in it."""
    counts, spans, end = [], [], 0
    for rank, pieces in enumerate(by_rank):
        first, end = end, end + 1
        for piece in pieces if rank != own_rank else ():
            spans.append((piece, slice(end, end := end + piece.shard.size)))
        counts.append(end - first)
    return counts, spans


def _array(tensor: Tensor) -> Any:
    """On a CPU a NumPy view, whose strided copies are many times faster than Paddle's."""
    return np.from_dlpack(tensor.detach()) if tensor.place.is_cpu_place() else tensor
