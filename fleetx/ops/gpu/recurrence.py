"""The causal convolution and the delta rule in batched stock ops, for a GPU and a static graph.

Each has a form over a tree's segments, for training, and one in which rows continue from a state.
They compute in the type of their inputs, so callers pass float32 and turn autocast off.

Both factors of a matmul have the same batch axes, or one has none: to broadcast others, Paddle
uploads an array of pointers, and waits for that.
"""

from collections.abc import Callable
from functools import cache, reduce
from typing import Any, TypeVar

import numpy as np
import paddle
from paddle import Tensor
from paddle.pir import Value

from fleetx.ops import gpu
from fleetx.ops.gpu.chunks import CHUNK, Batch, Chunking, Lookup
from fleetx.ops.runtime.differentiable import hand_back, keep, take_saved
from fleetx.ops.tree import Numbers, Tree, tree_over
from fleetx.spec.recurrent import HEAD_TOKENS

T = TypeVar("T")


def convolve_segments(weight: Tensor, tree: Tree | None, x: Tensor) -> Tensor:
    """x is [batch, length, channels], and the weight [taps, channels] in any shape."""
    weight = weight.astype(x.dtype).reshape([-1, x.shape[2]])
    taps, channels = weight.shape
    windows = _once(tree, x, taps, lambda own: Lookup(_windows(own, taps).ravel()))
    seen = windows(x.flatten(0, 1)).reshape([-1, taps, channels])
    return (seen * weight).sum(1).reshape(x.shape)


def recur_segments(
    tree: Tree | None, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> Tensor:
    """As `reference_recurrence`, whose result has the shape of v."""
    chunking, results = _once(tree, v, "chunks", Chunking), []
    inputs = [x.flatten(0, 1) for x in (*_for_each_head(q, k, v), v, log_decay, beta)]
    for batch in chunking.batches:
        chunks = _Chunks.of(batch, inputs)
        results.append(chunks.run(_first_states(batch, chunks))[0])
    return chunking.joined(results).reshape(v.shape)


def parts_of_heads(tree: Tree | None, x: Tensor, group: int) -> int:
    """Into how many equal runs to divide x[batch, length, key heads, ...], to bound the memory."""
    key_heads, size = x.shape[2], _once(tree, x, "chunks", Chunking).padded_size
    divisors = (n for n in range(1, key_heads) if key_heads % n == 0)
    return next((n for n in divisors if key_heads // n * group * size <= HEAD_TOKENS), key_heads)


class ConvolveRows:
    """A call continues each row from `state`, and leaves there what follows its real tokens.

    None stands for a state of zeros. `real[rows, tokens]` is 0 for padding, which may be anywhere.
    """

    def __init__(self, weight: Tensor, state: Tensor | None, real: Tensor | None) -> None:
        self._weight, self._real = weight, real
        self.state: Any = state

    def __call__(self, x: Tensor) -> Tensor:
        weight, real = self._weight.astype(x.dtype).reshape([-1, x.shape[2]]), self._real
        taps, channels = weight.shape
        if self.state is None:
            self.state = paddle.zeros([_size(x, 0), taps - 1, channels], x.dtype)
        length = _size(x, 1)
        if real is not None:  # the real tokens move to the front
            x = _taken(x, ((1 - real) * length + paddle.arange(length)).argsort(1))
        window = paddle.concat([self.state, x], 1)
        terms = (_span(window, tap, length) * weight[tap] for tap in range(taps))
        y = reduce(paddle.add, terms)  # `add_n` would upload an array of pointers
        if real is None:
            self.state = window[:, length:].clone()  # a view would hold all tokens
            return y
        self.state = _taken(window, real.sum(1, keepdim=True) + paddle.arange(taps - 1))
        return _taken(y, (real.cumsum(1) - 1).clip(0))


class RecurRows:
    """The same for the delta rule."""

    def __init__(self, state: Tensor | None, real: Tensor | None) -> None:
        self._real = real
        self.state: Any = state

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        if self._real is not None:  # padding neither decays the state nor writes to it
            real = self._real.astype(v.dtype).unsqueeze(2)
            log_decay, beta = log_decay * real, beta * real
        inputs, is_graph = [*_for_each_head(q, k, v), v, log_decay, beta], type(v) is Value
        if self.state is None and not is_graph:
            return self._from_zeros(inputs)
        if self.state is None:
            shape = [_size(v, 0), v.shape[2], k.shape[3], v.shape[3]]
            self.state = paddle.zeros(shape, v.dtype)
        by_head = [x.transpose([0, 2, 1, *range(3, x.ndim)]) for x in inputs]
        is_step = not is_graph and v.shape[1] == 1
        return (self._step(*by_head) if is_step else self._in_turn(by_head)).transpose([0, 2, 1, 3])

    def _step(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        state = self.state * log_decay.exp().unsqueeze(3)
        written = beta.unsqueeze(3) * (v - k @ state)
        self.state = state + k.transpose([0, 1, 3, 2]) * written
        return q @ self.state

    def _from_zeros(self, inputs: list[Tensor]) -> Tensor:
        v = inputs[2]
        chunking = _once(None, v, "chunks", Chunking)
        (batch,) = chunking.batches  # since all rows have one length
        chunks = _Chunks.of(batch, [x.flatten(0, 1) for x in inputs])
        first_states = _first_states(batch, chunks)
        y, written = chunks.run(first_states)
        states = chunks.last_states(first_states, written).unflatten(0, [v.shape[0], -1])
        self.state = states[:, -1].clone()
        return chunking.joined([y]).reshape(v.shape)

    def _in_turn(self, inputs: list[Tensor]) -> Tensor:
        """A chunk at a time, in a loop that a graph can hold for any length."""
        values = inputs[2]
        length = _size(values, 2)

        def goes_on(first: Any, *_: Tensor) -> Any:
            return first < length

        def add_chunk(first: Any, state: Tensor, y: Tensor) -> list[Any]:
            stop = first + CHUNK
            q, k, v, log_decay, beta = (paddle.slice(x, [2], [first], [stop]) for x in inputs)
            chunks = _Chunks(q, k, v, log_decay, beta, _solved)
            more, written = chunks.run(state)
            return [stop, chunks.last_states(state, written), paddle.concat([y, more], 2)]

        # The results follow a spare token, since oneDNN fails on an empty slice.
        zero = length * 0
        variables = [zero, self.state, paddle.slice(values, [2], [zero], [zero + 1])]
        if type(values) is Value:
            variables = paddle.static.nn.while_loop(goes_on, add_chunk, variables)
        else:
            while goes_on(*variables):
                variables = add_chunk(*variables)
        _, self.state, y = variables
        return y[:, :, 1:]


class _Chunks:
    """The delta rule within each chunk. The inputs are [chunks, heads, size, ...].

    From a first state S, the tokens write `inverse @ (beta * (v - decayed k @ S))`. The inverse is
    that of a triangle, which says how much of each earlier token's writing a token reads again.
    """

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        invert: Callable[[Tensor], Tensor],
    ) -> None:
        self._q, self._k, self._v = q, k, v
        ones = paddle.ones([_size(k, 2)] * 2, k.dtype)
        before = ones.tril(-1)
        # Each span is summed by itself. A difference of two long sums would lose the small decays.
        so_far = (log_decay.unsqueeze(2) * ones).tril()  # with a mask, oneDNN's matmul is wrong
        self._between = (so_far @ before).exp().tril()
        self._since_start = so_far.sum(3, keepdim=True).exp()
        self._until_end = (log_decay @ before).exp().unsqueeze(3)
        self._across = log_decay.sum(2).exp().unsqueeze([2, 3])
        overlaps = paddle.matmul(k, k, transpose_y=True) * self._between * beta.unsqueeze(3)
        self._writing = invert(overlaps) * beta.unsqueeze(2)

    @classmethod
    def of(cls, batch: Batch, inputs: list[Tensor]) -> "_Chunks":
        q, k, v, log_decay, beta = map(batch.of, inputs)
        real = batch.real.astype(v.dtype)
        return cls(q, k, v, log_decay * real, beta * real, _Inverse.apply)

    def run(self, states: Tensor | None) -> tuple[Tensor, Tensor]:
        """The results, and the values that the tokens write."""
        scores = paddle.matmul(self._q, self._k, transpose_y=True) * self._between
        if states is None:
            written = self._writing @ self._v
            return scores @ written, written
        written = self._writing @ (self._v - self._since_start * (self._k @ states))
        return self._since_start * (self._q @ states) + scores @ written, written

    def last_states(self, states: Tensor | None, written: Tensor) -> Tensor:
        added = paddle.matmul(self._k * self._until_end, written, transpose_x=True)
        return added if states is None else states * self._across + added

    def affine(self) -> tuple[Tensor, Tensor]:
        """The same as `transitions @ states + addends`, before the states are known."""
        stored = paddle.matmul(self._k * self._until_end, self._writing, transpose_x=True)
        kept = self._across * paddle.eye(self._k.shape[3], dtype=self._k.dtype)
        return kept - stored @ (self._k * self._since_start), stored @ self._v


def _first_states(batch: Batch, chunks: _Chunks) -> Tensor | None:
    if batch.scan is None or batch.parents is None:
        return None
    return batch.parents(batch.scan(*chunks.affine()))


class _Inverse(paddle.autograd.PyLayer):
    """Of the triangle that has ones on the diagonal, and x below it.

    It joins the inverses of ever larger blocks on the diagonal. A series of x's powers would take
    as many matmuls, but with repeated keys its terms grow to 1e18 before they cancel.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        size = x.shape[-1]
        first, *others = _corners(size, x.dtype, gpu.index())
        inverse = paddle.eye(size, dtype=x.dtype) - x * first
        for corner in others:
            inverse = inverse - inverse @ (x * corner) @ inverse
        keep(ctx, [x], inverse.detach())
        return inverse

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (inverse,) = take_saved(ctx)
        left = paddle.matmul(inverse, gradient, transpose_x=True)
        return -paddle.matmul(left, inverse, transpose_y=True).tril(-1)


@cache
def _corners(size: int, dtype: paddle.dtype, device: int | None) -> list[Tensor]:
    """For blocks of 2, 4, 8 and so on along the diagonal, masks of their lower left quarters."""
    rows, columns = np.indices((size, size))
    levels = range(max(size - 1, 1).bit_length())
    masks = (((rows ^ columns) >> level == 1) & (rows > columns) for level in levels)
    return [gpu.to_device(mask.astype(np.float32)).astype(dtype) for mask in masks]


def _solved(x: Tensor) -> Tensor:
    """The same inverse for a graph, in which the size is not known."""
    identity = paddle.ones([_size(x, 2)] * 2, x.dtype).tril().triu()
    return paddle.linalg.triangular_solve(x, identity, upper=False, unitriangular=True)


def keeping_inputs(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Keeps only the inputs for backward, and runs `function` again there, without autocast."""
    if not paddle.is_grad_enabled() or all(x.stop_gradient for x in inputs):
        return function(*inputs)
    return _KeepingInputs.apply(function, *inputs)


class _KeepingInputs(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        ctx.function = function
        keep(ctx, [*inputs], *inputs)
        return function(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [x.detach() for x in take_saved(ctx)]
        for x, is_wanted in zip(inputs, ctx.wanted, strict=True):
            x.stop_gradient = not is_wanted
        with paddle.enable_grad(), paddle.amp.auto_cast(enable=False):
            ctx.function(*inputs).backward(gradient)
        return hand_back(ctx, *(x.grad for x in inputs))


def _once(tree: Tree | None, x: Tensor, purpose: object, make: Callable[[Tree], T]) -> T:
    """For all blocks of a pass. Without a tree, each row of x[batch, length, ...] is a root."""
    own = tree_over(x, tree)
    return gpu.shared(own, (purpose, gpu.index()), lambda: make(own))


def _windows(tree: Tree, taps: int) -> Numbers:
    """[tokens, taps]: each token after its nearest ancestors, with -1 before its root's start."""
    previous = np.append(tree.previous, -1)  # and nothing comes before -1
    columns = [np.arange(tree.size)]
    while len(columns) < taps:
        columns.insert(0, previous[columns[0]])
    return np.stack(columns, 1)


def _for_each_head(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    group = v.shape[2] // k.shape[2]
    return [x if group == 1 else paddle.stack([x] * group, 3).flatten(2, 3) for x in (q, k)]


def _size(x: Tensor, axis: int) -> Any:
    return paddle.shape(x)[axis] if type(x) is Value else x.shape[axis]


def _span(x: Tensor, first: int, length: Any) -> Tensor:
    return paddle.slice(x, [1], [first], [first + length])


def _taken(x: Tensor, places: Tensor) -> Tensor:
    """From x[rows, tokens, channels], each row's tokens at its `places[rows, count]`."""
    firsts = paddle.arange(_size(x, 0)).unsqueeze(1) * _size(x, 1)
    return paddle.gather_nd(x.flatten(0, 1), (firsts + places).unsqueeze(2))
