"""A group of ranks and its collectives. In a group of one, each of them does nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor

# Returns a collective's result. On a GPU the call makes later kernels wait for it, not the host.
Pending = Callable[[], Tensor]


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    handle: Any = None  # Paddle's group

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sums a contiguous tensor over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(x, group=self.handle)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Stacks every rank's tensor along a new first axis."""
        if self.size == 1:
            return x.unsqueeze(0)
        stacked = paddle.empty([self.size, *x.shape], x.dtype)
        dist.stream.all_gather(stacked, x.contiguous(), self.handle, use_calc_stream=True)
        return stacked.reshape([self.size, *x.shape])

    def all_reduce_max(self, x: Tensor) -> Tensor:
        return x if self.size == 1 else self.all_gather(x).max(0)

    def reduce_scatter(self, stacked: Tensor) -> Tensor:
        """Sums `stacked[size, ...]` over the ranks, and returns this rank's entry of the sum."""
        if self.size == 1:
            return stacked[0]
        part = paddle.empty(stacked.shape[1:], stacked.dtype)
        dist.stream.reduce_scatter(
            part, stacked.contiguous(), group=self.handle, use_calc_stream=True
        )
        return part

    def start_all_reduce(self, x: Tensor) -> Pending:
        return _pending(dist.stream.all_reduce(x, group=self.handle, sync_op=False), x)

    def start_reduce_scatter(self, own: Tensor, whole: Tensor) -> Pending:
        """Sums this rank's equal part of `whole` into `own`, which may be that very part."""
        task = dist.stream.reduce_scatter(own, whole, group=self.handle, sync_op=False)
        return _pending(task, own, whole)

    def start_all_gather(self, whole: Tensor, own: Tensor) -> Pending:
        """Fills `whole` with the ranks' equal parts. `own` may be this rank's part of it."""
        return _pending(dist.stream.all_gather(whole, own, self.handle, sync_op=False), whole, own)

    def all_to_all(
        self, rows: Tensor, sent: list[int] | None = None, received: list[int] | None = None
    ) -> Tensor:
        """Rank r gets the next `sent[r]` rows, at least one, or else an equal part."""
        if self.size == 1:
            return rows
        result = paddle.empty([sum(received or [len(rows)]), *rows.shape[1:]], rows.dtype)
        dist.stream.alltoall_single(
            result, rows.contiguous(), received, sent, group=self.handle, use_calc_stream=True
        )
        return result


def _pending(task: Any, *tensors: Tensor) -> Pending:
    """The first tensor is the result. All stay alive while the collective uses them."""

    def finish() -> Tensor:
        task.wait()
        return tensors[0]

    return finish
