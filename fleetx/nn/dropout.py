"""Dropout whose masks follow from the seed, the layer's name and each token's place in the run.

So on a CPU the masks depend neither on the layout nor on the micro-batch size.
"""

import numpy as np
from paddle import Tensor, nn

from fleetx import ops
from fleetx.distributed.mesh import Layout
from fleetx.nn.context import WHOLE_ROWS, Context
from fleetx.nn.layer import BiasPending, Layer
from fleetx.nn.norm import Norm


class Dropout(nn.Layer):
    """For an input that holds whole samples along its first axis."""

    def __init__(self, name: str, probability: float) -> None:
        super().__init__()
        self.layer_name, self.probability = name, probability

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.probability):
            return x
        rows = x if x.ndim > 1 else x.unsqueeze(1)
        mask = ops.DropoutMask(
            self.probability, self.layer_name, *np.indices(rows.shape[:-1], sparse=True)
        )
        dropped = ops.dropout_add(rows, None, None, mask)
        return dropped if x.ndim > 1 else dropped.squeeze(1)


def attention_mask(
    probability: float,
    layer_name: str,
    layout: Layout,
    heads: int,
    samples: np.ndarray,
    queries: np.ndarray,
) -> ops.DropoutMask:
    """For this rank's `heads`. The arrays broadcast to [batch, length]."""
    first = (layout.mp.rank * layout.sep.size + layout.sep.rank) * heads
    own = np.arange(first, first + heads)[:, None]
    return ops.DropoutMask(probability, layer_name, samples[:, None], own, queries[:, None])


class Residual(Layer):
    """x + dropout(branch) in one op, for hidden states that may be divided among ranks."""

    def __init__(
        self,
        name: str,
        probability: float,
        layout: Layout,
        scale: float = 1.0,
        norm: Norm | None = None,
    ) -> None:
        """The branch first passes `norm`, and `scale` multiplies it."""
        super().__init__()
        self.scale, self.norm = scale, norm
        self.layer_name, self.probability, self.layout = name, probability, layout

    def forward(
        self, x: Tensor | None, branch: Tensor | BiasPending, context: Context = WHOLE_ROWS
    ) -> Tensor:
        output, bias = branch if isinstance(branch, BiasPending) else (branch, None)
        mask = None
        if self.training and self.probability:
            places = context.dropout_places(output, self.layout)
            mask = ops.DropoutMask(self.probability, self.layer_name, *places)
        if self.norm is not None:
            output, bias = ops.dropout_add(output, bias, None, None), None
            if x is not None and mask is None and self.scale == 1:
                return self.norm.close_branch(x, output)
            output = self.norm(output)
        return ops.dropout_add(output, bias, x, mask, self.scale)

    def is_replayable(self) -> bool:
        return True
