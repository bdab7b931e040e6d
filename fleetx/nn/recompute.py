"""Activation recomputation, also known as gradient checkpointing."""

from collections.abc import Callable

import paddle
from paddle import Tensor
from paddle.distributed.fleet.utils import recompute

from fleetx.ops import bfloat16, randomness


def recomputed(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Keeps only `x`, and runs `function` again in backward, with the same dropout masks."""
    if not paddle.is_grad_enabled() or x.stop_gradient:
        return function(x)
    place, rounds = randomness.current_place(), bfloat16.is_on()
    states = [(generator, generator.get_state()) for generator in randomness.generators()]

    def run(x: Tensor) -> Tensor:
        for generator, state in states:  # for a stock dropout in a user's block
            generator.set_state(state)
        with randomness.at(place), bfloat16.switched(rounds):
            return function(x)

    return recompute(run, x, preserve_rng_state=False)
