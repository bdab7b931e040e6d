"""Draws tokens by the Gumbel-max trick: each logit gets noise of its own, and the largest wins.

The noise is a hash of the draw's key and the token's id. So rounding changes a draw only where the
two best nearly tie. With cumulative probabilities, each error would move all later borders.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetx.common.hashing import column_bits

Logits = NDArray[np.float32]
Results = NDArray[np.float32]  # for each draw, a row with the fields of `Drawn`

LEAST_EXPONENT = -87.0  # below it, a float32 holds no normal exponential


class Draw(NamedTuple):
    """Asks for one token."""

    row: int  # of the logits
    key: int  # 64 bits
    temperature: float = 1.0  # from 1e-30 to 1e30, which float32 can divide by
    is_greedy: bool = False
    top_k: int = 0
    top_p: float = 1.0
    adjusted: Callable[[Logits], Logits] | None = None  # the row with its penalties, as a copy


class Drawn(NamedTuple):
    """Its numbers are from before all cuts and penalties. They are NaN if the logits are faulty."""

    token: int
    log_probability: float  # at a temperature of 1, among the tokenizer's ids
    tempered: float  # at the draw's temperature, and among all of the model's ids, as in training
    entropy: float  # of that distribution


def reference_draws(logits: Logits, draws: Sequence[Draw], tokens: int) -> Results:
    """Among the first `tokens` ids. It defines the draws of fast_draws.py."""
    with np.errstate(over="ignore"):  # minus infinity is right for a tiny temperature
        return np.array([_drawn(logits[draw.row], draw, tokens) for draw in draws], np.float32)


def _drawn(whole: Logits, draw: Draw, tokens: int) -> Drawn:
    if not np.isfinite((logits := whole[:tokens]).max()):
        return Drawn(0, np.nan, np.nan, np.nan)
    values = draw.adjusted(logits) if draw.adjusted else logits
    token = int(values.argmax())
    if not draw.is_greedy and np.isfinite(values[token]):
        token = _winner(values, draw)
    exponents, weights = _weighed(logits, 1.0)
    log_probability = exponents[token] - np.log(weights.sum())
    if draw.temperature != 1 or len(whole) > tokens:
        exponents, weights = _weighed(whole, draw.temperature)
    total = weights.sum()
    entropy = np.log(total) - (weights * np.maximum(exponents, LEAST_EXPONENT)).sum() / total
    return Drawn(token, log_probability, exponents[token] - np.log(total), entropy)


def _weighed(logits: Logits, temperature: float) -> tuple[Logits, Logits]:
    """Exponents of at most 0, and their exponentials."""
    exponents = (logits - logits.max()) / np.float32(temperature)
    return exponents, np.exp(exponents)


def _winner(values: Logits, draw: Draw) -> int:
    tokens, weights = candidates(values, draw)
    bits = column_bits(np.array([draw.key], np.uint64), tokens)
    # A token's noise is at most -log(bits / 2^32), which leaves only a few that can beat the top.
    top = weights.argmax()
    near = weights * 2**32 >= bits.astype(np.float32) * (0.999 * float(np.exp(gumbel(bits[top]))))
    exponents = (values[tokens[near]].astype(np.float64) - values[tokens[top]]) / draw.temperature
    return int(tokens[near][(exponents + gumbel(bits[near])).argmax()])


def gumbel(bits: NDArray[np.uint32]) -> NDArray[np.float64]:
    """Few bits give much noise, so that float32 too can tell the largest noises apart."""
    return -np.log(-np.log1p(-(bits + 0.5) / 2**32))


def candidates(values: Logits, draw: Draw) -> tuple[NDArray[np.integer], Logits]:
    """The tokens that may be drawn, and weights in proportion to their probabilities.

    Tokens that tie at a cut all stay.
    """
    tokens: NDArray[np.integer] = np.arange(len(values), dtype=np.uint32)
    if 0 < draw.top_k < len(values):
        tokens = np.flatnonzero(values >= np.partition(values, -draw.top_k)[-draw.top_k])
        values = values[tokens]
    _, weights = _weighed(values, draw.temperature)
    if draw.top_p == 1:
        return tokens, weights
    falling = np.sort(values)[::-1]
    totals = _weighed(falling, draw.temperature)[1].cumsum(dtype=np.float64)
    kept = np.flatnonzero(values >= falling[totals.searchsorted(draw.top_p * totals[-1])])
    return tokens[kept], weights[kept]


def within_min_p(values: Logits, draw: Draw, min_p: float) -> Logits:
    """With all of the draw's cuts made, since transformers makes that of min-p last."""
    floor = values.max() + draw.temperature * np.log(min_p)
    if draw.top_p < 1 and np.isfinite(floor):
        floor = max(floor, values[candidates(values, draw)[0]].min())
    return np.where(values < floor, np.float32(-np.inf), values)


def log_softmax(logits: Logits) -> Logits:
    shifted = logits - logits.max()
    return shifted - np.log(np.exp(shifted).sum())
