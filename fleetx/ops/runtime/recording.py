"""A list of kernel calls, with the memory that they work on."""

import ctypes
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from paddle import Tensor

Memory: TypeAlias = Tensor | np.ndarray

_ROW = np.dtype([("kernel", "u8"), ("integers", "i8", 20), ("reals", "f8", 4)])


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
