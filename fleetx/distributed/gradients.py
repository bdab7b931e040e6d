"""Turns each rank's gradients into sums over the whole job."""

from collections.abc import Iterator
from functools import partial

import paddle
from paddle import Tensor

from fleetx.distributed.group import Group
from fleetx.distributed.layout import Layout
from fleetx.distributed.parameter import sum_own_rows
from fleetx.distributed.weights import Weight

_SMALL = 1 << 18  # tensors with fewer values travel together
_BUCKET = 1 << 23


class GradientReducer:
    """Sums, never averages: the optimizer divides by the job's count of targets."""

    def __init__(self, weights: list[Weight], layout: Layout) -> None:
        self._weights, self._layout = weights, layout
        self._own_rows: dict[int, Tensor] = {}
        self._spent: Tensor | None = None
        if layout.sharding_stage >= 2:
            for index, weight in enumerate(weights):
                if weight.has_whole_parameter:
                    weight.parameter.register_hook(partial(self._keep_own_rows, index))
                    weight.parameter.has_gradient_hook = True

    def collect(self) -> list[Tensor]:
        """One step's gradients, shaped like each weight's `values`. They last until `discard`."""
        layout = self._layout
        gradients = [self._take(index) for index in range(len(self._weights))]
        pairs = list(zip(self._weights, gradients, strict=True))
        _sum_all([g for weight, g in pairs if not weight.is_sharded], layout.sharding)
        _sum_all(gradients, layout.replicas)
        _sum_all([g for weight, g in pairs if self._is_partial(weight)], layout.mp)
        _sum_all([g for weight, g in pairs if weight.spec.tied], layout.ends)
        return gradients

    def discard(self) -> None:
        self._own_rows.clear()
        for weight in self._weights:
            _free_gradient(weight.parameter)

    def drop_whole_gradient(self) -> None:
        """At stage 2, frees the last gradient that was scattered. Call it after each backward."""
        if self._spent is not None:
            _free_gradient(self._spent)
            self._spent = None

    def _is_partial(self, weight: Weight) -> bool:
        saw_own_tokens = self._layout.sequence_parallel and not weight.spec.mp_split
        return weight.spec.mp_partial or saw_own_tokens

    def _keep_own_rows(self, index: int, gradient: Tensor) -> None:
        # Autograd stores `gradient` after this hook, so each call frees the one before.
        self.drop_whole_gradient()
        rows = sum_own_rows(gradient, self._layout.sharding)
        earlier = self._own_rows.get(index)
        self._own_rows[index] = rows if earlier is None else earlier.add_(rows)
        self._spent = self._weights[index].parameter

    def _take(self, index: int) -> Tensor:
        weight = self._weights[index]
        parameter, gradient = weight.parameter, self._own_rows.pop(index, None)
        if gradient is None:
            gradient = paddle.zeros_like(parameter) if parameter.grad is None else parameter.grad
            if weight.has_whole_parameter:
                gradient = sum_own_rows(gradient, self._layout.sharding)
                _free_gradient(parameter)
        padded = weight.has_whole_parameter and gradient.shape != weight.values.shape
        return gradient[: weight.values.shape[0]] if padded else gradient.contiguous()


def _free_gradient(parameter: Tensor) -> None:
    parameter.clear_gradient(False)  # Paddle ignores this argument when it is given by name


def _sum_all(tensors: list[Tensor], group: Group) -> None:
    if group.size == 1:
        return
    for bucket in _buckets([tensor for tensor in tensors if tensor.size]):
        if len(bucket) == 1:
            group.sum_(bucket[0])
            continue
        summed = group.sum_(paddle.concat([tensor.reshape([-1]) for tensor in bucket]))
        parts = summed.split([int(tensor.size) for tensor in bucket])
        for tensor, part in zip(bucket, parts, strict=True):
            paddle.assign(part.reshape(tensor.shape), tensor)


def _buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    filling: dict[str, list[Tensor]] = {}
    for tensor in tensors:
        if tensor.size >= _SMALL:
            yield [tensor]
            continue
        bucket = filling.setdefault(str(tensor.dtype), [])
        bucket.append(tensor)
        if len(bucket) >= _BUCKET // _SMALL and sum(int(t.size) for t in bucket) >= _BUCKET:
            yield filling.pop(str(tensor.dtype))
    yield from filling.values()
