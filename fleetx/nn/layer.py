"""What the layers share."""

from typing import NamedTuple

import numpy as np
from paddle import Tensor, nn

from fleetx import ops
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.placement import Placement, place, placements_of


class Layer(nn.Layer):
    """Keeps parameters and sublayers as plain attributes too, since Paddle's look-up is slow."""

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        self.__dict__[name] = value

    def is_replayable(self) -> bool:
        """A layer's promise that its own code may be replaced by a replay of its kernel calls.

        It must call only fleetx's kernels, and the same ones in every pass. Whatever changes
        between passes must come from its input, its parameters, a dropout mask, or the context's
        `replay_inputs`. Each subclass has to make the promise itself.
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
