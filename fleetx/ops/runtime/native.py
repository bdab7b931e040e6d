"""Loads the kernel library, calls into it, and records those calls for a replay."""

import ctypes
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import paddle
from paddle import Tensor
from paddle.pir import Value
from paddle.profiler import RecordEvent
from paddle.profiler.utils import in_profiler_mode
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

from fleetx.common.compiler import BuildError
from fleetx.common.console import log
from fleetx.common.heartbeat import heartbeat
from fleetx.common.machine import thread_count, uses_kernels
from fleetx.ops import gpu
from fleetx.ops.runtime import assigned
from fleetx.ops.runtime.build import build_library

Memory: TypeAlias = Tensor | np.ndarray

_ROW = np.dtype([("kernel", "u8"), ("integers", "i8", 20), ("reals", "f8", 4)])
_LARGE = 1 << 19  # values in a large tensor
_LINE_BYTES = 64
_CPU = paddle.CPUPlace()
_ARRAY_TYPES = {paddle.float32: "float32", paddle.bfloat16: "uint16"}
_NUMBERS: dict[type, Any] = {bool: ctypes.c_int64, int: ctypes.c_int64, float: ctypes.c_double}

_recording: "ContextVar[Recording | None]" = ContextVar("recording", default=None)  # per thread


class _Call(NamedTuple):
    kernel: Any  # a function of ctypes
    values: list[Any]
    pointers: list[int]  # which of the values are addresses


def address(memory: Memory) -> int:
    return memory.ctypes.data if isinstance(memory, np.ndarray) else memory.data_ptr()


class Recording:
    def __init__(self, run_table: Callable[[np.ndarray], None]) -> None:
        """`run_table` takes a row per call, so that no Python runs between the kernels."""
        self._run_table = run_table
        self._table: np.ndarray | None = None
        self.calls: list[_Call] = []
        self.refreshers: dict[int, Callable[[], None]] = {}  # each fills the array at its address
        self.originals: dict[int, int] = {}  # of rounded copies, by address
        self._buffers: dict[int, Tensor] = {}
        self._seen: list[Memory] = []  # kept alive, so that no two have one address

    def add_buffer(self, buffer: Tensor) -> None:
        self._buffers[address(buffer)] = buffer

    def add_call(self, kernel: Any, values: list[Any], given: Sequence[Any]) -> None:
        pointers = [i for i, argument in enumerate(given) if isinstance(argument, Memory)]
        self.calls.append(_Call(kernel, values, pointers))
        self._seen += [given[i] for i in pointers]

    def is_whole(self, inputs: Iterable[Memory], results: Iterable[Tensor]) -> bool:
        """Whether the calls alone lead from the inputs to the results.

        One of Paddle's ops among them shows as a buffer that no kernel wrote, or that none read.
        """
        uses = Counter(call.values[i] for call in self.calls for i in call.pointers)
        uses.update(ends := {*map(address, results)})
        for copy, original in self.originals.items():
            uses[copy] = uses[original] = uses[copy] + uses[original] - 1
        own, known = self._buffers.keys(), {*map(address, inputs), *self.refreshers}
        return ends <= own and uses.keys() <= own | known and all(uses[a] > 1 for a in own)

    def reuse_buffers(self, results: Iterable[Tensor]) -> None:
        """Lets a buffer serve again after its last use, while it is still in cache."""
        passing = self._buffers.keys() - map(address, results)
        last_use = {call.values[i]: call for call in self.calls for i in call.pointers}
        spare: dict[int, list[int]] = defaultdict(list)  # addresses, by size
        moved: dict[int, int] = {}
        for call in self.calls:
            used = {i: call.values[i] for i in call.pointers if call.values[i] in passing}
            sizes = {old: _bytes_of(self._buffers[old]) for old in used.values()}
            for old in sizes.keys() - moved:
                moved[old] = spare[sizes[old]].pop() if spare[sizes[old]] else old
            for i, old in used.items():
                call.values[i] = moved[old]
            for old in sizes:
                if last_use[old] is call:
                    spare[sizes[old]].append(moved[old])

    def run(self, calls: slice = slice(None)) -> None:
        """The first run makes the list final."""
        if self._table is None:
            self._table = np.array([_row(call) for call in self.calls], _ROW)
        self._run_table(self._table[calls])


def _bytes_of(buffer: Tensor) -> int:
    return int(buffer.size) * buffer.element_size()


def _row(call: _Call) -> tuple[object, ...]:
    """A `Call` of csrc/cpu/replay.cc."""
    integers: list[int] = []
    reals: list[float] = []
    for kind, value in zip(call.kernel.argtypes, call.values, strict=True):
        (reals if kind is ctypes.c_double else integers).append(value or 0)
    integers += [0] * (_ROW["integers"].shape[0] - len(integers))
    reals += [0] * (_ROW["reals"].shape[0] - len(reals))
    return ctypes.cast(call.kernel, ctypes.c_void_p).value, integers, reals


def available() -> bool:
    """Whether the kernels are switched on and could be built. The first call builds them."""
    return uses_kernels() and _library() is not None


def serves(tensor: Tensor, or_bfloat16: bool = False) -> bool:
    """Whether the model's CPU kernels can take this tensor."""
    if type(tensor) is Value:  # a static graph is being traced
        return False
    has_type = tensor.dtype == paddle.float32 or (or_bfloat16 and tensor.dtype == paddle.bfloat16)
    return tensor.place.is_cpu_place() and has_type and available()


@functools.cache
def _library() -> ctypes.CDLL | None:
    try:
        path = str(build_library(cuda=gpu.index() is not None))
        library = ctypes.CDLL(path)
    except (BuildError, OSError) as error:
        log.warning(f"{error}; using the slower stock Paddle ops")
        return None
    load_op_meta_info_and_register_op(path)
    library.fleetx_set_threads(ctypes.c_int64(thread_count()))
    return library


def call(kernel: str, *arguments: Tensor | np.ndarray | float | None) -> None:
    """Runs `fleetx_<kernel>` of csrc/cpu, and lets other Python threads run meanwhile.

    Tensors and arrays become pointers, None a null pointer, ints int64 and floats doubles.
    """
    function = _function(kernel)
    if function.argtypes is None:
        function.argtypes = [_NUMBERS.get(type(a), ctypes.c_void_p) for a in arguments]
    values = [_pointer(a) if isinstance(a, Memory) else a for a in arguments]
    if recording := _recording.get():
        recording.add_call(function, values, arguments)
    if in_profiler_mode():
        with RecordEvent(f"fleetx::{kernel}"):
            function(*values)
    else:
        function(*values)
    heartbeat.beat()


def _pointer(memory: Memory) -> int:
    if isinstance(memory, np.ndarray):
        assert memory.flags.c_contiguous
    else:
        assert memory.is_contiguous() and memory.dtype in _ARRAY_TYPES
    return address(memory)


@functools.cache
def _function(kernel: str) -> Any:
    return getattr(_library(), f"fleetx_{kernel}")


def empty(*shape: int, dtype: paddle.dtype = paddle.float32) -> Tensor:
    if (size := math.prod(shape)) < _LARGE:
        buffer = paddle._C_ops.empty(shape, dtype, _CPU)  # a third of paddle.empty's time
    else:
        # Paddle asks for page-aligned blocks, and glibc cannot put one where another just was.
        kind = np.dtype(_ARRAY_TYPES[dtype])
        array = aligned_bytes(kind.itemsize * size).view(kind).reshape(shape)
        buffer = Tensor(array, _CPU, zero_copy=True)
    if recording := _recording.get():
        recording.add_buffer(buffer)
    return buffer


def aligned_bytes(size: int) -> np.ndarray:
    """Uninitialized memory that starts on a cache line."""
    memory = np.empty(size + _LINE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % _LINE_BYTES :][:size]


def empty_like(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else empty(*tensor.shape)


def new_recording() -> Recording:
    return Recording(lambda table: call("run_calls", table, len(table)))


def recorded_in(recording: Recording) -> AbstractContextManager[object]:
    return assigned(_recording, recording)


def refresh_on_replay(array: np.ndarray, refresh: Callable[[], None]) -> None:
    """For an argument of kernels that changes from pass to pass."""
    if recording := _recording.get():
        recording.refreshers[address(array)] = refresh


def constant_on_replay(array: np.ndarray) -> None:
    """For an argument of kernels that never changes."""
    refresh_on_replay(array, lambda: None)


def pair_on_replay(result: Tensor, copy: Tensor) -> None:
    """For a kernel's result and its rounded copy, of which later kernels may read either."""
    if recording := _recording.get():
        recording.originals[address(copy)] = address(result)


def rows_and_width(x: Tensor) -> tuple[int, int]:
    *leading, width = x.shape
    return math.prod(leading), width


def require_shape(tensor: Tensor | None, *shape: int) -> None:
    """Kernels trust their sizes, so a mismatch has to stop here."""
    if tensor is not None and tuple(tensor.shape) != shape:
        raise ValueError(f"expected a tensor of shape {shape}, got {tuple(tensor.shape)}")
