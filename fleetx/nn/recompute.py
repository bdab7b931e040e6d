"""Activation recomputation, also known as gradient checkpointing."""

from collections.abc import Callable
from contextvars import copy_context

import paddle
from paddle import Tensor
from paddle.distributed.fleet.utils import recompute

from fleetx.ops import randomness


def recomputed(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Keeps only `x`, and runs `function` again in backward, with the same dropout masks."""
    if not paddle.is_grad_enabled() or x.stop_gradient:
        return function(x)
    place, variables = randomness.current_place(), copy_context()
    states = [(generator, generator.get_state()) for generator in randomness.generators()]

    def run(x: Tensor) -> Tensor:
        for generator, state in states:  # for a stock dropout in a user's block
            generator.set_state(state)
        with randomness.at(place):
            return variables.copy().run(function, x)

    return recompute(run, x, preserve_rng_state=False)
