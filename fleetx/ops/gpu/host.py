"""The host's memory beside a GPU's, and copies between them that no kernel waits for."""

import ctypes
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import paddle
from paddle import Tensor

_ARRAY_TYPES = {paddle.float32: np.float32, paddle.float16: np.float16, paddle.bfloat16: np.uint16}
_ADDED_AT_ONCE = 1 << 23  # values
_POLL_SECONDS = 1e-4


def on_host() -> AbstractContextManager[None]:
    """Paddle makes new tensors on its current device, and `_slice` even copies its result there."""
    return paddle.device.device_guard("cpu")


def wait_for(event: paddle.device.Event) -> None:
    """Unlike Paddle's own wait, this lets signal handlers and the watchdog's thread run."""
    while not event.query():
        time.sleep(_POLL_SECONDS)


class Pinned:
    """A flat buffer of page-locked memory. Its copies are queued on the current stream."""

    def __init__(self, size: int, dtype: paddle.dtype) -> None:
        zeros = np.zeros(size, _ARRAY_TYPES[dtype])
        self._tensor = paddle.to_tensor(zeros, place=paddle.CUDAPinnedPlace())
        memory = (ctypes.c_uint8 * zeros.nbytes).from_address(self._tensor.data_ptr())
        memory.owner = self._tensor  # type: ignore[attr-defined]  # so that views keep it alive
        self._array = np.frombuffer(memoryview(memory).cast("B"), zeros.dtype)

    def view(self, start: int, size: int) -> Tensor:
        """For the CPU's kernels, which do not take a pinned tensor."""
        return Tensor(self._array[start : start + size], paddle.CPUPlace(), zero_copy=True)

    def upload(self, target: Tensor, start: int = 0) -> None:
        """Fills a flat tensor with the values from `start` on."""
        target.copy_(self._part(start, len(target)), False)

    def download(self, source: Tensor) -> None:
        self._tensor.copy_(source, False)

    def _part(self, start: int, size: int) -> Tensor:
        return Tensor(self._tensor.get_tensor()._slice(start, start + size), self._tensor.place)


class CopyStream:
    """A second queue of the GPU. What runs on it must allocate nothing."""

    def __init__(self) -> None:
        self._stream, self._main = paddle.device.Stream(), paddle.device.current_stream()
        self._scratch = paddle.empty([_ADDED_AT_ONCE], "float32")

    @contextmanager
    def beside(self) -> Iterator[Callable[[], None]]:
        """The block's work follows what is queued so far, and runs beside what is queued later.

        It yields a function that makes kernels which are queued after its call wait for that work.
        """
        done = paddle.device.Event()
        self._stream.wait_stream(self._main)
        with paddle.device.stream_guard(self._stream):
            yield lambda: self._main.wait_event(done)
        done.record(self._stream)

    def add(self, source: Pinned, target: Tensor) -> None:
        """Within `beside`. The GPU adds, since the host would have to wait for `target`."""
        for start in range(0, len(target), _ADDED_AT_ONCE):
            stop = min(start + _ADDED_AT_ONCE, len(target))
            source.upload(part := self._scratch._slice(0, stop - start), start)
            target._slice(start, stop).add_(part)

    def wait(self) -> None:
        """Makes the host wait for all that is queued here."""
        wait_for(self._stream.record_event())
