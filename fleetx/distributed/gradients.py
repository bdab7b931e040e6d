"""Turns each rank's gradients into sums over the whole job."""

import math
from collections.abc import Iterable, Iterator
from functools import partial

import paddle
from paddle import Tensor

from fleetx.distributed.group import Group, Pending
from fleetx.distributed.layout import Layout
from fleetx.distributed.overlap import EarlyStarts
from fleetx.distributed.parameter import start_summing_own_rows
from fleetx.distributed.weights import Weight
from fleetx.ops.differentiable import adopt_gradient

_SMALL = 1 << 18  # tensors with fewer values always travel together
BUCKET = 1 << 23


class GradientReducer:
    """Sums, never averages: the optimizer divides by the job's count of targets."""

    def __init__(self, weights: list[Weight], layout: Layout) -> None:
        self._weights, self._layout = weights, layout
        self._own_rows: dict[int, Tensor] = {}
        self._scatters: dict[int, Pending] = {}
        self._sums: list[Pending] = []
        self._early: EarlyStarts | None = None
        whole = [i for i, weight in enumerate(weights) if weight.has_whole_parameter]
        if layout.sharding_stage >= 2:
            for index in whole:
                weights[index].parameter.register_hook(partial(self._keep_own_rows, index))
                weights[index].parameter.has_gradient_hook = True
        elif layout.overlaps_gradients and layout.sharding_stage == 1:
            self._early = EarlyStarts(weights, [[i] for i in reversed(whole)], self._start_scatter)
        elif layout.overlaps_gradients and layout.replicas.size > 1:
            buckets = list(self._buckets(reversed(range(len(weights)))))
            self._early = EarlyStarts(weights, buckets, self._start_replicas_sum)

    def expect(self, passes: int) -> None:
        """Call before a step with that many backward passes."""
        if self._early:
            self._early.expect(passes)

    def collect(self) -> list[Tensor]:
        """One step's gradients, shaped like each weight's `values`. They last until `discard`."""
        layout, weights = self._layout, list(enumerate(self._weights))
        if self._early:
            self._early.start_the_rest()
        for pending in self._sums:
            pending()
        self._finish_scatters()
        gradients = [self._take(index) for index, _ in weights]
        for group, indices in (
            (layout.sharding, (i for i, weight in weights if not weight.is_sharded)),
            (layout.replicas, (i for i, _ in weights if not self._sums)),
            (layout.mp, (i for i, weight in weights if self._is_partial(weight))),
            (layout.ends, (i for i, weight in weights if weight.spec.tied)),
        ):
            for bucket in self._buckets(indices) if group.size > 1 else ():
                _start_sum([gradients[i] for i in bucket], group)()
        return gradients

    def discard(self) -> None:
        for travelling in (self._own_rows, self._scatters, self._sums):
            travelling.clear()
        for weight in self._weights:
            _free_gradient(weight.parameter)

    def after_pass(self) -> None:
        if self._layout.sharding_stage >= 2:
            self._finish_scatters()

    def _finish_scatters(self) -> None:
        """Keeps this rank's rows of the gradients under way, and frees the whole ones."""
        for index, pending in self._scatters.items():
            rows, earlier = pending(), self._own_rows.get(index)
            self._own_rows[index] = rows if earlier is None else earlier.add_(rows)
            _free_gradient(self._weights[index].parameter)
        self._scatters.clear()

    def _is_partial(self, weight: Weight) -> bool:
        saw_own_tokens = self._layout.sequence_parallel and not weight.spec.mp_split
        return weight.spec.mp_partial or saw_own_tokens

    def _keep_own_rows(self, index: int, gradient: Tensor) -> None:
        # Autograd stores `gradient` after this hook, so each call finishes the one before.
        self._finish_scatters()
        self._scatters[index] = start_summing_own_rows(gradient, self._layout.sharding)
        if not self._layout.overlaps_gradients:
            rows = self._scatters[index]()
            self._scatters[index] = lambda: rows

    def _start_scatter(self, bucket: list[int]) -> None:
        for index in bucket:
            gradient = _gradient(self._weights[index].parameter)
            self._scatters[index] = start_summing_own_rows(gradient, self._layout.sharding)

    def _start_replicas_sum(self, bucket: list[int]) -> None:
        gradients = [_gradient(self._weights[index].parameter) for index in bucket]
        self._sums.append(_start_sum(gradients, self._layout.replicas))

    def _take(self, index: int) -> Tensor:
        weight = self._weights[index]
        if not weight.has_whole_parameter:
            return _gradient(weight.parameter)
        if index not in self._own_rows:
            self._start_scatter([index])
            self._finish_scatters()
        gradient, rows = self._own_rows.pop(index), weight.values.shape[0]
        return gradient if gradient.shape[0] == rows else gradient[:rows]

    def _buckets(self, indices: Iterable[int]) -> Iterator[list[int]]:
        """Weights whose gradients travel as one tensor."""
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
    """The parameter's own tensor, so that a sum in place lasts."""
    if parameter.grad is None:
        adopt_gradient(parameter, paddle.zeros_like(parameter))
    elif not parameter.grad.is_contiguous():
        adopt_gradient(parameter, parameter.grad.contiguous())
    return parameter.grad


def _free_gradient(parameter: Tensor) -> None:
    parameter.clear_gradient(False)  # Paddle ignores this argument when it is given by name


def _start_sum(tensors: list[Tensor], group: Group) -> Pending:
    """Sums each of the tensors in place."""
    if len(tensors) == 1:
        return group.start_sum_(tensors[0])
    pending = group.start_sum_(paddle.concat([tensor.reshape([-1]) for tensor in tensors]))

    def finish() -> Tensor:
        summed = pending()
        parts = summed.split([math.prod(tensor.shape) for tensor in tensors])
        for tensor, part in zip(tensors, parts, strict=True):
            paddle.assign(part.reshape(tensor.shape), tensor)
        return summed

    return finish
