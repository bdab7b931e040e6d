"""The gated delta rule on a CPU: its time per token as sequences grow, and its errors.

python -m benchmarks.recurrence
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import paddle
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fleetx import ops

LENGTHS = 1024, 2048, 4096, 8192, 16384
SHORT_EXAMPLES = 8, 32, 128
TAPS, EPSILON = 4, 1e-6
CASES = "no decay", "weak decay", "strong decay", "sudden decay", "repeated keys"  # a head for each
PARTS = "result", "d qkvz", "d ba", "d convolution", "d a_log", "d dt_bias"
_BLOCK = 256  # tokens whose states the float64 recurrence holds at once


def hard_inputs(length: int, size: int) -> list[np.ndarray]:
    """qkvz, ba and the weights, for the `CASES`."""
    normal, heads = np.random.default_rng(0).normal, len(CASES)
    qkvz, ba = normal(size=(1, length, heads, 4 * size)), normal(size=(1, length, heads, 2))
    ba[0, :, 3, 1] = 6 * ba[0, :, 3, 1] - 9  # most tokens keep the state, and a few wipe it out
    qkvz[0, :, 4, size : 2 * size] = qkvz[0, 0, 4, size : 2 * size]
    ba[0, :, 4, 0] += 5  # so each token replaces nearly all that the last one wrote
    a_log, dt_bias = np.log([1e-6, 1e-2, 16, 16, 1e-6]), np.ones(heads)
    weights = normal(0, 0.5, (TAPS, heads, 3 * size)), a_log, dt_bias, normal(1, 0.1, size)
    return [x.astype(np.float32) for x in (qkvz, ba, *weights)]


def recurrence(*inputs: torch.Tensor) -> torch.Tensor:
    """The op token by token, for one sequence whose heads each have their own keys."""
    (qkvz,), (ba,), filters, a_log, dt_bias, norm = inputs
    length, heads, size = len(qkvz), len(a_log), len(norm)
    padded = F.pad(qkvz[..., : 3 * size], (0, 0, 0, 0, TAPS - 1, 0))
    sums = torch.stack([padded[tap : tap + length] * filters[tap] for tap in range(TAPS)]).sum(0)
    q, k, v = F.silu(sums).unsqueeze(2).split(size, 3)
    q, k = (x * (x.square().sum(3, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    decays = (-a_log.exp() * F.softplus(ba[..., 1] + dt_bias))[..., None, None].exp()
    betas = ba[..., 0, None, None].sigmoid()

    def run(state: torch.Tensor, *block: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        outputs = []
        for query, key, value, decay, beta in zip(*block, strict=True):
            state = decay * state
            state = torch.baddbmm(state, key.mT, beta * (value - torch.bmm(key, state)))
            outputs.append(torch.bmm(query, state))
        return state, torch.stack(outputs)

    state, blocks = qkvz.new_zeros(heads, size, size), []
    for block in zip(*(x.split(_BLOCK) for x in (q, k, v, decays, betas)), strict=True):
        state, outputs = checkpoint(run, state, *block, use_reentrant=True)
        blocks.append(outputs[:, :, 0] * size**-0.5)
    return F.rms_norm(torch.cat(blocks), [size], norm, EPSILON) * F.silu(qkvz[..., 3 * size :])


def errors(length: int, size: int) -> np.ndarray:
    """The kernels' relative errors against float64, as [`CASES`, `PARTS`]."""
    arrays, heads = hard_inputs(length, size), len(CASES)
    dy = np.random.default_rng(1).normal(size=(length, heads, size)).astype(np.float32)
    wide = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    (exact := recurrence(*wide)).backward(torch.tensor(dy, dtype=torch.float64))
    expected = [exact.detach().numpy(), *(np.asarray(x.grad) for x in wide[:-1])]

    qkvz, ba, *weights = own = [paddle.to_tensor(x, stop_gradient=False) for x in arrays]
    y = ops.tensor_of(ops.gated_delta_rule(qkvz, ba, ops.DeltaWeights(*weights), EPSILON))
    (y := y.reshape(dy.shape)).backward(paddle.to_tensor(dy))
    found = [y.numpy(), *(x.grad.numpy() for x in own[:-1])]

    def by_head(x: np.ndarray) -> np.ndarray:
        return np.linalg.norm(np.moveaxis(x, max(x.ndim - 2, 0), 0).reshape(heads, -1), axis=1)

    return np.stack([by_head(a - b) / by_head(b) for a, b in zip(found, expected, strict=True)], 1)


class Layer:
    """Gated DeltaNet with its three projections."""

    def __init__(self, width: int, heads: int, size: int) -> None:
        self.width, self.heads, self.size = width, heads, size
        shapes = [width, heads * 4 * size], [width, heads * 2], [heads * size, width]
        self.qkvz, self.ba, self.out = (_trained(shape, width**-0.5) for shape in shapes)
        small = [TAPS, heads * 3 * size], [heads], [heads], [size]
        self.weights = ops.DeltaWeights(*(_trained(shape, 0.5) for shape in small))

    def mix(self, tree: ops.Tree | None, qkvz: paddle.Tensor, ba: paddle.Tensor) -> paddle.Tensor:
        return ops.tensor_of(ops.gated_delta_rule(qkvz, ba, self.weights, EPSILON, tree))

    def __call__(self, tree: ops.Tree | None, x: paddle.Tensor) -> paddle.Tensor:
        qkvz, ba = (ops.linear(x, w).reshape([0, 0, self.heads, -1]) for w in (self.qkvz, self.ba))
        return ops.linear(self.mix(tree, qkvz, ba), self.out)

    def microseconds(self, tokens: int, tree: ops.Tree | None) -> tuple[float, float]:
        """Per token, forward and backward: of the whole layer, and of the rule alone."""
        by_head = [[1, tokens, self.heads, width] for width in (4 * self.size, 2)]
        whole = _seconds(partial(self, tree), [[1, tokens, self.width]])
        return 1e6 * whole / tokens, 1e6 * _seconds(partial(self.mix, tree), by_head) / tokens


def _trained(shape: list[int], scale: float = 1.0) -> paddle.Tensor:
    values = np.random.default_rng(0).standard_normal(shape, np.float32) * np.float32(scale)
    return paddle.to_tensor(values, stop_gradient=False)


def _seconds(function: Callable[..., paddle.Tensor], shapes: list[list[int]]) -> float:
    """The CPU time of all threads."""
    inputs = [_trained(shape) for shape in shapes]
    start = time.process_time()
    y = function(*inputs)
    y.backward(y.detach())
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--heads", type=int, default=16)
    parser.add_argument("--head-size", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3, help="the fastest counts")
    options = parser.parse_args()

    layer, row = Layer(options.width, options.heads, options.head_size), LENGTHS[1]
    runs: dict[str, tuple[int, ops.Tree | None]] = {f"1 x {n:,}": (n, None) for n in LENGTHS}
    for n in SHORT_EXAMPLES:
        tree = ops.Tree(np.arange(0, row + 1, n), np.full(row // n, -1))
        runs[f"{row // n} x {n}, packed"] = row, tree
    rounds = [[layer.microseconds(*run) for run in runs.values()] for _ in range(options.rounds)]
    print("CPU microseconds per token, forward and backward\n")
    print("| Tokens | Layer | Without its projections |\n|---|---|---|")
    for name, (whole, alone) in zip(runs, np.min(rounds, axis=0), strict=True):
        print(f"| {name} | {whole:.1f} | {alone:.1f} |")

    print("\nRelative errors against a float64 recurrence, at 8,192 tokens\n")
    print(f"| Case | {' | '.join(PARTS)} |\n|{'---|' * (len(PARTS) + 1)}")
    for case, found in zip(CASES, errors(8192, options.head_size), strict=True):
        print(f"| {case} | {' | '.join(f'{error:.1e}' for error in found)} |")


if __name__ == "__main__":
    main()
