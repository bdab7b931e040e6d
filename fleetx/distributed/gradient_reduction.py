"""Reduces each gradient along the axes on which its placement is partial."""

import math
from collections.abc import Iterable, Iterator
from functools import partial

import paddle
from paddle import Tensor

from fleetx.distributed.collectives import Group, Pending
from fleetx.distributed.mesh import PARAMETER_AXES, Layout
from fleetx.distributed.overlap import OverlappedReduction
from fleetx.distributed.parameters.placement import Placement
from fleetx.distributed.parameters.weights import Weight
from fleetx.distributed.zero import start_reduce_scatter_rows
from fleetx.ops.differentiable import adopt_gradient

_SMALL = 1 << 18  # tensors with fewer values always share a bucket
BUCKET = 1 << 23


class GradientReducer:
    """Sums, never averages: the optimizer divides by the job's count of targets."""

    def __init__(self, weights: list[Weight], layout: Layout) -> None:
        self._weights, self._layout = weights, layout
        self._own_rows: dict[int, Tensor] = {}
        self._reduce_scatters: dict[int, Pending] = {}
        self._all_reduces: list[Pending] = []
        self._overlap: OverlappedReduction | None = None
        whole = [i for i, weight in enumerate(weights) if weight.has_whole_parameter]
        if layout.zero_stage >= 2:
            for index in whole:
                weights[index].parameter.register_hook(partial(self._keep_own_rows, index))
                weights[index].parameter.has_gradient_hook = True
        elif layout.overlaps_gradients and layout.zero_stage == 1:
            self._overlap = OverlappedReduction(
                weights, [[i] for i in reversed(whole)], self._start_reduce_scatter
            )
        elif layout.overlaps_gradients and layout.replicas.size > 1:
            buckets = list(self._buckets(reversed(range(len(weights)))))
            self._overlap = OverlappedReduction(weights, buckets, self._start_replicas_all_reduce)

    def expect(self, passes: int) -> None:
        """Call before a step with that many backward passes."""
        if self._overlap:
            self._overlap.expect(passes)

    def reduce(self) -> list[Tensor]:
        """One step's gradients, shaped like each weight's `values`. They last until `discard`."""
        layout, weights = self._layout, list(enumerate(self._weights))
        if self._overlap:
            self._overlap.start_the_rest()
        for pending in self._all_reduces:
            pending()
        self._finish_reduce_scatters()
        gradients = [self._take(index) for index, _ in weights]
        for axis in PARAMETER_AXES:
            group = layout.holders(axis)
            if group.size == 1 or (axis == "replicas" and self._all_reduces):  # those were early
                continue
            partials = (i for i, weight in weights if weight.placements[axis] is Placement.PARTIAL)
            for bucket in self._buckets(partials):
                _start_all_reduce([gradients[i] for i in bucket], group)()
        return gradients

    def discard(self) -> None:
        for under_way in (self._own_rows, self._reduce_scatters, self._all_reduces):
            under_way.clear()
        for weight in self._weights:
            _free_gradient(weight.parameter)

    def after_pass(self) -> None:
        if self._layout.zero_stage >= 2:
            self._finish_reduce_scatters()

    def _finish_reduce_scatters(self) -> None:
        """Keeps this rank's rows of the gradients under way, and frees the whole ones."""
        for index, pending in self._reduce_scatters.items():
            rows, earlier = pending(), self._own_rows.get(index)
            self._own_rows[index] = rows if earlier is None else earlier.add_(rows)
            _free_gradient(self._weights[index].parameter)
        self._reduce_scatters.clear()

    def _keep_own_rows(self, index: int, gradient: Tensor) -> None:
        # Autograd stores `gradient` after this hook, so each call finishes the one before.
        self._finish_reduce_scatters()
        self._reduce_scatters[index] = start_reduce_scatter_rows(gradient, self._layout.sharding)
        if not self._layout.overlaps_gradients:
            rows = self._reduce_scatters[index]()
            self._reduce_scatters[index] = lambda: rows

    def _start_reduce_scatter(self, bucket: list[int]) -> None:
        for index in bucket:
            gradient = _gradient(self._weights[index].parameter)
            self._reduce_scatters[index] = start_reduce_scatter_rows(
                gradient, self._layout.sharding
            )

    def _start_replicas_all_reduce(self, bucket: list[int]) -> None:
        gradients = [_gradient(self._weights[index].parameter) for index in bucket]
        self._all_reduces.append(_start_all_reduce(gradients, self._layout.replicas))

    def _take(self, index: int) -> Tensor:
        weight = self._weights[index]
        if not weight.has_whole_parameter:
            return _gradient(weight.parameter)
        if index not in self._own_rows:
            self._start_reduce_scatter([index])
            self._finish_reduce_scatters()
        gradient, rows = self._own_rows.pop(index), weight.values.shape[0]
        return gradient if gradient.shape[0] == rows else gradient[:rows]

    def _buckets(self, indices: Iterable[int]) -> Iterator[list[int]]:
        """Groups the weights whose gradients share one collective."""
        alone_from = BUCKET if self._layout.fuses_gradients else _SMALL
        filling: dict[str, tuple[list[int], int]] = {}
        for index in indices:
            weight = self._weights[index]
            size, kind = math.prod(weight.values.shape), str(weight.parameter.dtype)
            if size >= alone_from:
                yield [index]
            elif size:
                bucket, filled = filling.pop(kind, ([], 0))
                if filled + size >= BUCKET:
                    yield [*bucket, index]
                else:
                    filling[kind] = [*bucket, index], filled + size
        yield from (bucket for bucket, _ in filling.values())


def _gradient(parameter: Tensor) -> Tensor:
    """The parameter's own gradient tensor, so that reducing it in place takes effect."""
    if parameter.grad is None:
        adopt_gradient(parameter, paddle.zeros_like(parameter))
    elif not parameter.grad.is_contiguous():
        adopt_gradient(parameter, parameter.grad.contiguous())
    return parameter.grad


def _free_gradient(parameter: Tensor) -> None:
    parameter.clear_gradient(False)  # Paddle ignores this argument when it is given by name


def _start_all_reduce(tensors: list[Tensor], group: Group) -> Pending:
    """All-reduces the tensors in place, with one collective."""
    if len(tensors) == 1:
        return group.start_all_reduce(tensors[0])
    pending = group.start_all_reduce(paddle.concat([tensor.reshape([-1]) for tensor in tensors]))

    def finish() -> Tensor:
        summed = pending()
        parts = summed.split([math.prod(tensor.shape) for tensor in tensors])
        for tensor, part in zip(tensors, parts, strict=True):
            paddle.assign(part.reshape(tensor.shape), tensor)
        return summed

    return finish
