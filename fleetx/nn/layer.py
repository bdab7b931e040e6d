"""What the layers share."""

import math
from collections.abc import Callable
from contextvars import copy_context
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.distributed.fleet.utils import recompute

from fleetx import ops
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.placement import Placement, place, placements_of
from fleetx.ops import Operand
from fleetx.ops.runtime import randomness

Result = TypeVar("Result")  # a tensor or an operand, or a tuple of those


class Layer(nn.Layer):
    """Keeps parameters and sublayers as plain attributes too, since Paddle's look-up is slow."""

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        self.__dict__[name] = value

    def is_replayable(self) -> bool:
        """A layer's promise that its own code may be replaced by a replay of its kernel calls.

        It must call only fleetx's kernels, and the same ones in every pass. Whatever changes
        between passes must come from its input, its parameters, a dropout mask, or the paged
        cache's table and positions. Each subclass has to make the promise itself.
        """
        return False


class BiasPending(NamedTuple):
    """A layer's output before its bias is added, which `Residual` then does in its own pass."""

    output: Tensor
    bias: Tensor | None


def all_replayable(root: nn.Layer) -> bool:
    layers = (x for x in root.sublayers(include_self=True) if not isinstance(x, nn.LayerList))
    # A subclass may compute anything, so it does not inherit the promise.
    return all("is_replayable" in vars(type(x)) and x.is_replayable() for x in layers)


def mark_sequence_parallel(layer: nn.Layer, layout: Layout) -> None:
    """For a layer that sees only this rank's tokens, and so computes partial gradients."""
    for parameter in layer.parameters() if layout.sequence_parallel else ():
        if placements_of(parameter)["mp"] is Placement.REPLICATED:
            place(parameter, "mp", Placement.PARTIAL)


def rows_at(hidden: Tensor, places: np.ndarray) -> Tensor:
    """[batch, length, width] to [places, width], for places that count through the batch."""
    return hidden.flatten(0, 1).gather(ops.to_device(places))


def spread_rows(rows: Tensor, places: np.ndarray, shape: tuple[int, ...]) -> Tensor:
    """Undoes `rows_at` for a [batch, length] of this shape. The other tokens get zeros."""
    sources = np.full(math.prod(shape), len(places))
    sources[places] = np.arange(len(places))
    rows = paddle.concat([rows, paddle.zeros([1, rows.shape[1]], rows.dtype)])
    return rows.gather(ops.to_device(sources)).reshape([*shape, -1])


def recomputed(function: Callable[..., Result], x: Tensor | Operand, *others: Tensor) -> Result:
    """Gradient checkpointing: keeps only the inputs, and runs `function` again in backward.

    The second run has the same dropout masks, and gets a plain tensor.
    """
    if not paddle.is_grad_enabled() or ops.tensor_of(x).stop_gradient:
        return function(x, *others)
    variables = copy_context()  # with the micro-batch's place in the run
    states = [(generator, generator.get_state()) for generator in randomness.generators()]
    first: list[Any] = [x]  # the first run's input, then its result: Paddle passes only tensors

    def run(tensor: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        for generator, state in states:  # for a stock dropout in a user's block
            generator.set_state(state)
        result = variables.copy().run(function, first[0] if first else tensor, *others)
        if first:
            first[0] = result
        return tuple(map(ops.tensor_of, _as_tuple(result)))

    tensors = recompute(run, ops.tensor_of(x), *others, preserve_rng_state=False)
    result = first.pop()
    tracked = tuple(
        replace(own, tensor=tensor) if isinstance(own, Operand) else tensor
        for own, tensor in zip(_as_tuple(result), tensors, strict=True)
    )
    return cast(Result, tracked if isinstance(result, tuple) else tracked[0])


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)
