"""Weights in 8 and 4 bits, as the blocks of GGUF's Q8_0 and Q4_0. It needs no Paddle.

A block holds 32 consecutive inputs of one output: a float16 scale, then their levels. The same
values give the same bytes on every machine, so decoding, training and files agree.
"""

import ctypes
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from fleetx.common import compiler
from fleetx.common.console import log
from fleetx.common.heartbeat import heartbeat
from fleetx.common.machine import thread_count, uses_kernels

BLOCK = 32  # inputs
BLOCK_BYTES = {"bfloat16": 2 * BLOCK, "int8": BLOCK + 2, "int4": BLOCK // 2 + 2}  # of one output

SOURCE = Path(__file__).with_name("quantizer.cc")
# A fused multiply-add would round otherwise than the reference does.
CXX_FLAGS = ["-std=c++17", "-O3", "-fPIC", "-shared", "-ffp-contract=off"]

# Where int4 tries to put a block's largest value, before the levels are clipped to -8 to 7.
_TARGETS = np.array([-8, -8.9, -8.6, -8.3, -7.7, -7.4, -7, 7, 7.4], np.float32)
_VALUES_PER_TASK = 1 << 18  # which stay in cache


def bytes_per_weight(weight_type: str) -> float:
    return BLOCK_BYTES[weight_type] / BLOCK


def row_bytes(weight_type: str, inputs: int) -> int:
    return -(-inputs // BLOCK) * BLOCK_BYTES[weight_type]


def tensor_type(weight_type: str, is_table: bool) -> str:
    """The type of one matrix of a model. In 4 bits, its tables of tokens would lose too much."""
    return "int8" if weight_type == "int4" and is_table else weight_type


def quantize(values: np.ndarray, weight_type: str) -> np.ndarray:
    """The bytes of values[..., inputs]. Zeros fill the last block of a row."""
    *leading, inputs = values.shape
    rows = values.reshape(-1, inputs)
    blocks = np.empty((len(rows), row_bytes(weight_type, inputs)), np.uint8)
    encode = _int4_encoder() if weight_type == "int4" else _encode_int8
    step = max(1, _VALUES_PER_TASK // inputs)

    def fill(first: int) -> None:
        part = np.ascontiguousarray(rows[first : first + step], np.float32)
        if inputs % BLOCK:
            part = np.pad(part, [(0, 0), (0, -inputs % BLOCK)])
        with np.errstate(all="ignore"):  # what is not finite shows in the scale
            scales, codes = encode(part.reshape(-1, BLOCK))
        target = blocks[first : first + step].reshape(len(scales), -1)
        target[:, :2].view(np.float16)[:, 0], target[:, 2:] = scales, codes

    with ThreadPoolExecutor(thread_count()) as pool:
        list(pool.map(fill, range(0, len(rows), step)))
    heartbeat.beat()
    return blocks.reshape(*leading, blocks.shape[1])


def dequantize(blocks: np.ndarray, weight_type: str, inputs: int | None = None) -> np.ndarray:
    """In float32, which is exact. `inputs` cuts off the zeros that filled a last block."""
    each = np.ascontiguousarray(blocks).reshape(-1, BLOCK_BYTES[weight_type])
    scales, codes = each[:, :2].view(np.float16).astype(np.float32), each[:, 2:]
    if weight_type == "int4":
        codes = np.concatenate([codes & 15, codes >> 4], axis=1) - np.uint8(8)
    width = blocks.shape[-1] // BLOCK_BYTES[weight_type] * BLOCK
    values: np.ndarray = (codes.view(np.int8) * scales).reshape(*blocks.shape[:-1], width)
    return values[..., :inputs]


def rounded(values: np.ndarray, weight_type: str) -> np.ndarray:
    return dequantize(quantize(values, weight_type), weight_type, values.shape[-1])


def _encode_int8(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The largest value gets level 127, and halves round away from zero."""
    tops = np.abs(values).max(1, keepdims=True)
    scales = np.where(np.isfinite(tops), tops / 127, np.float32("nan"))
    doubled = np.where(scales > 1e-30, values * (2 / scales), 0).astype(np.int16)
    levels = (doubled + (doubled >= 0)) >> 1
    return scales[:, 0].astype(np.float16), levels.astype(np.uint8)


def _encode_int4(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The reference of quantizer.cc. A code is its level plus 8."""
    scales = _least_error_scales(values).astype(np.float16)
    divisors = scales.astype(np.float32)[:, None]
    steps = np.where(np.abs(divisors) > 0, values / divisors, 0)
    codes = (_nearest_levels(steps) + 8).astype(np.uint8)
    return scales, codes[:, : BLOCK // 2] | codes[:, BLOCK // 2 :] << 4


def _least_error_scales(values: np.ndarray) -> np.ndarray:
    """Each target gives levels, and least squares their scale. The smallest error wins.

    The error of a large value counts for more, since a model depends on those most.
    """
    tops = values[np.arange(len(values)), np.abs(values).argmax(1)]
    shares = np.ascontiguousarray(values.T) / np.where(tops == 0, 1, tops)
    importance = shares * shares
    best_fits, best_steps = np.zeros_like(tops), np.zeros_like(tops)
    for target in _TARGETS:
        levels = _nearest_levels(shares * target)
        # Unlike NumPy's, these sums have a defined order.
        products = sum(importance * levels * shares)
        steps = products / sum(importance * levels * levels)
        fits = steps * products  # by how much the squared error falls
        best_steps = np.where(fits > best_fits, steps, best_steps)
        best_fits = np.fmax(fits, best_fits)
    return np.where(np.isfinite(tops), best_steps * tops, np.float32("nan"))


def _nearest_levels(steps: np.ndarray) -> np.ndarray:
    levels: np.ndarray = np.rint(steps.clip(-8, 7))
    return levels


def _int4_encoder() -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
    library = _library() if uses_kernels() else None
    return functools.partial(_encode_int4_with, library) if library else _encode_int4


def _encode_int4_with(library: ctypes.CDLL, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    def call(kernel: str, *arrays: np.ndarray) -> None:
        library[kernel](*[a.ctypes for a in arrays], ctypes.c_int64(len(values)))

    exact = np.empty(len(values), np.float32)
    call("fleetx_int4_scales", values, exact)
    scales, codes = exact.astype(np.float16), np.empty((len(values), BLOCK // 2), np.uint8)
    call("fleetx_int4_codes", values, scales.astype(np.float32), codes)
    return scales, codes


@functools.cache
def _library() -> ctypes.CDLL | None:
    def build(scratch: Path) -> Path:
        command = [*compiler.find_compiler(), *CXX_FLAGS, *compiler.processor_flags(), str(SOURCE)]
        compiler.run_compiler([*command, "-o", str(scratch / "library.so")], scratch)
        return scratch / "library.so"

    try:
        key = compiler.cache_key([SOURCE], CXX_FLAGS)
        return ctypes.CDLL(str(compiler.cached_library("quantizer", key, build)))
    except (compiler.BuildError, OSError) as error:
        log.warning(f"{error}; quantizing with NumPy, which is slower")
        return None
