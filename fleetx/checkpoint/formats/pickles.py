"""Paddle's pickles of NumPy arrays, read without running any code that the file names.

Not even NumPy's: the names that such a file uses lead to the stand-ins below.
"""

import math
import mmap
import pickle
import reprlib
from collections.abc import Callable, Mapping, Sized
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from fleetx.checkpoint.formats.arrays import Array, Mapped
from fleetx.checkpoint.formats.foreign import Unread
from fleetx.common.errors import InputError, first_line

_NUMBER_TYPES = ("f2", "f4", "f8", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "b1")
_MAPPED_BYTES = 1 << 17
_MAX_OPERATIONS = 1 << 21  # an array takes about 40
_MAX_TUPLE = 1000  # values, those of inner tuples included
_NAME_TABLE = "StructuredToParameterName@@"
_CUT_ARRAYS = "UnpackBigParamInfor@@"  # protocols 2 and 3 store arrays over 1 GiB in slices


def read_pickled_arrays(path: Path) -> dict[str, Array]:
    """Large arrays stay in the file until they are read."""
    with path.open("rb") as file:
        try:
            mapped = _MappedFile(file.fileno(), 0, access=mmap.ACCESS_READ)
            arrays = _arrays_of(_Unpickler(mapped).load())
            return {name: Mapped(values, mapped) for name, values in arrays.items()}
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        except Exception as error:  # damage can raise nearly anything
            raise InputError(
                f"{path} is damaged or no .pdparams file: {first_line(error)}"
            ) from None


def write_pickled_arrays(path: Path, arrays: Mapping[str, Unread]) -> None:
    """By its opcodes, since a pickler would need each array whole, and a copy of it."""
    with path.open("wb") as file:
        file.write(pickle.PROTO + bytes([4]) + pickle.EMPTY_DICT)
        for name, array in arrays.items():
            # An empty array that gets a state. NumPy 2's own form needs a module that 1 lacks.
            file.write(_pushing(name, np.ndarray, ((0,),)) + pickle.REDUCE + pickle.MARK)
            file.write(_pushing(1, array.shape, np.dtype("<f4"), False) + pickle.BINBYTES8)
            file.write((4 * math.prod(array.shape)).to_bytes(8, "little"))
            file.writelines(piece.data for piece in array.pieces())
            file.write(pickle.TUPLE + pickle.BUILD + pickle.SETITEM)
        file.write(_pushing(_NAME_TABLE, {name: name for name in arrays}))
        file.write(pickle.SETITEM + pickle.STOP)


def _pushing(*values: object) -> bytes:
    """The opcodes that put these on the stack. Protocol 3 has no frames around them."""
    return b"".join(pickle.dumps(value, 3)[2:-1] for value in values)


class _MappedFile(mmap.mmap):
    def read(self, size: Any = -1) -> Any:
        if size < _MAPPED_BYTES:
            return super().read(size)
        start = self.tell()
        self.seek(start + size)  # raises if the file is shorter
        return memoryview(self)[start : start + size]


class _Type:
    def __init__(self, code: str, *_: object) -> None:
        if code not in _NUMBER_TYPES:
            raise InputError(f"holds an array of the type {reprlib.repr(code)}, which is no number")
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = (">" if state[1] == ">" else "<") + self.code[-2:]


class _Array:
    values: np.ndarray

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_by_columns, data = state
        flat = np.frombuffer(data, dtype.code)
        self.values = flat.reshape(shape, order="F" if is_by_columns else "C")


def _from_buffer(data: Any, dtype: _Type, shape: Any, order: str) -> _Array:
    array = _Array()
    array.__setstate__((1, shape, dtype, order == "F", data))
    return array


_STAND_INS: dict[str, Callable[..., Any]] = {
    "numpy.ndarray": lambda *_: _Array(),
    "numpy.dtype": _Type,
    "numpy.core.multiarray._reconstruct": lambda *_: _Array(),
    "numpy.core.numeric._frombuffer": _from_buffer,
    "collections.OrderedDict": dict,
    "builtins.tuple": tuple,
    "_codecs.encode": lambda text, _: str.encode(text, "latin1"),
}


def _counted(operation: Callable[[Any], None]) -> Callable[["_Unpickler"], None]:
    def run(unpickler: "_Unpickler") -> None:
        operation(unpickler)
        unpickler.check_limits()

    return run


class _Unpickler(pickle._Unpickler):
    """Python's own, since the one in C allocates whatever size a file claims."""

    dispatch: ClassVar[dict[int, Any]] = {
        code: _counted(operation) for code, operation in pickle._Unpickler.dispatch.items()
    }
    dispatch[pickle.BYTEARRAY8[0]] = dispatch[pickle.BINBYTES8[0]]
    stack: list[Any]

    def __init__(self, file: _MappedFile) -> None:
        super().__init__(file)
        self._operations_left, self._values_left = _MAX_OPERATIONS, 2 * len(file)

    def check_limits(self) -> None:
        """References let a short file describe a vast object."""
        self._operations_left -= 1
        tuples, size = [item for item in self.stack[-1:] if type(item) is tuple], 0
        while tuples and (size := size + len(tuples[-1])) <= _MAX_TUPLE:
            tuples += [item for item in tuples.pop() if type(item) is tuple]
        if tuples or min(self._operations_left, self._values_left) < 0:
            raise InputError("describes far more objects than a model's weights take")

    def find_class(self, module: str, name: str) -> Any:
        known = f"{module}.{name}".replace("._core.", ".core.").replace("__builtin__", "builtins")
        if known not in _STAND_INS:
            raise InputError(f"asks for {module}.{name}, but only arrays are read from a pickle")

        def call(*arguments: Any) -> Any:  # a new function, since the file may alter what it gets
            made = _STAND_INS[known](*arguments)
            self._values_left -= len(made) if isinstance(made, Sized) else 0
            return made

        return call


def _arrays_of(stored: Any) -> dict[str, np.ndarray]:
    if not isinstance(stored, dict):
        raise InputError(f"holds a {type(stored).__name__}, not names and arrays")
    arrays: dict[str, Any] = {}
    for name, value in stored.items():
        value = value[-1] if isinstance(value, tuple) else value  # a tensor is (name, array)
        if isinstance(value, _Array):
            arrays[str(name)] = value.values
        elif not name.endswith("@@"):
            raise InputError(f"{name} is a {type(value).__name__}, not an array")
    for name, cut in stored.get(_CUT_ARRAYS, {}).items():
        slices = [arrays.pop(part) for part in cut["slices"]]
        arrays[name] = np.concatenate(slices).reshape(cut["OriginShape"])
    return arrays
