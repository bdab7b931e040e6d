"""The draws of draws.py, for all rows of a step at once, and where the logits are."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import paddle
from paddle import Tensor

from fleetx import ops
from fleetx.common.hashing import COLUMN_FACTORS, COLUMN_STEP
from fleetx.inference.draws import LEAST_EXPONENT, Draw, Logits, Results, reference_draws
from fleetx.ops import gpu
from fleetx.ops.runtime import native

# A `Draw` of csrc/cpu/draws.cc. The first two are addresses of rows.
_DRAW = np.dtype(
    [
        *[("logits", "u8"), ("adjusted", "u8"), ("key", "u8"), ("temperature", "f8")],
        *[("is_greedy", "i8"), ("top_k", "i8"), ("top_p", "f8")],
    ]
)
# Logits. Fewer are not worth a GPU's fifty launches, and more at once would take too much memory.
_LEAST_ON_DEVICE, _MOST_ON_DEVICE = 1 << 17, 1 << 23


def draw_tokens(logits: Tensor, draws: Sequence[Draw], tokens: int, model_tokens: int) -> Results:
    """`reference_draws(logits[:, :model_tokens], draws, tokens)`, for float32 logits."""
    if native.serves(logits):
        return _kernel_draws(logits.contiguous(), draws, tokens, model_tokens)
    if gpu.holds(logits) and len(draws) * tokens >= _LEAST_ON_DEVICE and all(map(_is_plain, draws)):
        step = max(1, _MOST_ON_DEVICE // tokens)
        parts = [draws[start : start + step] for start in range(0, len(draws), step)]
        whole = logits[:, :model_tokens]
        return paddle.concat([_stock_draws(whole, part, tokens) for part in parts]).numpy()
    return reference_draws(logits.numpy()[:, :model_tokens], draws, tokens)


def _kernel_draws(logits: Tensor, draws: Sequence[Draw], tokens: int, model_tokens: int) -> Results:
    rows, width = logits.shape
    if not (0 < tokens <= model_tokens <= width and all(0 <= x.row < rows for x in draws)):
        raise ValueError("a draw lies outside the logits")
    values = cast(Logits, np.from_dlpack(logits.detach()))  # which makes no copy
    copies = [x.adjusted(values[x.row, :tokens]) if x.adjusted else None for x in draws]
    table, first = np.empty(len(draws), _DRAW), native.address(logits)
    for number, (draw, copy) in enumerate(zip(draws, copies, strict=True)):
        own = first + 4 * width * draw.row
        adjusted = own if copy is None else native.address(copy)
        cuts = min(draw.top_k, tokens), draw.top_p
        table[number] = own, adjusted, draw.key, draw.temperature, draw.is_greedy, *cuts
    results = np.empty((len(draws), 4), np.float32)
    native.call("draw_tokens", table, results, len(draws), tokens, model_tokens)
    return results


def _is_plain(draw: Draw) -> bool:
    return not draw.adjusted and (draw.is_greedy or (draw.top_k, draw.top_p) == (0, 1))


def _stock_draws(logits: Tensor, draws: Sequence[Draw], tokens: int) -> Tensor:
    """Plain draws in Paddle's own ops."""
    # One upload, in a type that holds all of these exactly.
    given = [(x.row, x.key % 2**32, x.key >> 32, x.temperature, not x.is_greedy) for x in draws]
    rows, low, high, temperatures, has_noise = ops.to_device(np.array(given, np.float64)).split(
        5, 1
    )
    whole = logits.gather(rows.astype("int64").flatten())
    shifted, temperatures = _less_the_top(whole[:, :tokens]), temperatures.astype("float32")
    noise = _gumbel(low.astype("int64"), high.astype("int64"), tokens)
    scores = shifted / temperatures + noise * has_noise.astype("float32")
    drawn = scores.argmax(1, keepdim=True).clip(0, tokens - 1)  # even among NaNs

    log_probability = shifted.take_along_axis(drawn, 1) - _row_sums(shifted.exp()).log()
    exponents = _less_the_top(whole) / temperatures
    total = _row_sums(weights := exponents.exp())
    tempered = exponents.take_along_axis(drawn, 1) - total.log()
    entropy = total.log() - _row_sums(weights * exponents.clip(LEAST_EXPONENT)) / total
    return paddle.concat([drawn.astype("float32"), log_probability, tempered, entropy], 1)


def _less_the_top(values: Tensor) -> Tensor:
    return values - values.max(1, keepdim=True)


def _row_sums(values: Tensor) -> Tensor:
    return values.sum(1, "float64", keepdim=True).astype("float32")  # or small terms may be lost


def _gumbel(low: Tensor, high: Tensor, tokens: int) -> Tensor:
    """`gumbel(column_bits(...))`, from the halves of the keys, each [draws, 1]."""

    def whole(number: int) -> Tensor:  # an operator would take a Python number as a float
        return paddle.full([1], number, "int64")

    def times(bits: Tensor, factor: int) -> Tensor:  # the same 32 bits, and no overflow
        return bits * whole(factor - 2**32)

    def folded(bits: Tensor, shift: int) -> Tensor:
        bits = bits.bitwise_and(whole(2**32 - 1))
        return bits.bitwise_xor(bits.floor_divide(whole(2**shift)))

    bits = folded(times(paddle.arange(tokens, dtype="int64"), COLUMN_STEP) + low, 16)
    bits = folded(times(bits, COLUMN_FACTORS[0]), 13).bitwise_xor(high)
    bits = folded(times(bits, COLUMN_FACTORS[1]), 16)
    uniform = ((bits.astype("float32") + 0.5) * 2.0**-32).clip(max=1 - 2.0**-24)
    # Paddle's log1p(x) is log(1 + x) on a GPU, which would make the largest noises infinite.
    series = uniform * (1 + uniform * (1 / 2 + uniform / 3))
    return -paddle.where(uniform < 2**-6, series, -(1 - uniform).log()).log()
