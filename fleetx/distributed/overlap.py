"""Starts to reduce gradients while backward still computes those of earlier layers."""

from collections.abc import Callable
from functools import partial

from fleetx.common.errors import InputError
from fleetx.distributed.parameters.weights import Weight


class OverlappedReduction:
    """Calls `start` for each bucket of weights once the step's last pass has reached all of them.

    Buckets start in their order, so that all ranks agree, whichever weights each of them used.
    """

    def __init__(
        self, weights: list[Weight], buckets: list[list[int]], start: Callable[[list[int]], None]
    ) -> None:
        self._weights, self._buckets, self._start = weights, buckets, start
        self._bucket_of = {i: number for number, bucket in enumerate(buckets) for i in bucket}
        self.expect(0)
        for index in self._bucket_of:
            weights[index].parameter._register_backward_hook(partial(self._count, index))

    def expect(self, passes: int) -> None:
        self._missing, self._started = dict.fromkeys(self._bucket_of, passes), 0
        self._too_late: int | None = None

    def start_the_rest(self) -> None:
        if self._too_late is not None:  # Paddle would wrap an error from within backward
            raise InputError(
                f"{self._weights[self._too_late].shard.name} gets a gradient more than once in a "
                "pass, so its reduction cannot start early; set reduce_overlap and comm_overlap "
                "to false"
            )
        for bucket in self._buckets[self._started :]:
            self._start(bucket)
        self._started = len(self._buckets)

    def _count(self, index: int) -> None:
        if self._bucket_of[index] < self._started:
            self._too_late = index
        self._missing[index] -= 1
        while self._started < len(self._buckets):
            if any(self._missing[i] for i in self._buckets[self._started]):
                return
            self._start(self._buckets[self._started])
            self._started += 1
