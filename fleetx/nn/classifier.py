"""The head of a classifier or a regression."""

import numpy as np
from paddle import Tensor

from fleetx import ops
from fleetx.distributed import mappings, zero
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.placement import create_parameter, tensor_parallel_shard
from fleetx.nn.layer import Layer, rows_at
from fleetx.spec.tensor import TensorSpec


class ClassifierHead(Layer):
    """Computes logits from single tokens. Tensor-parallel ranks divide the width."""

    def __init__(self, spec: TensorSpec, layout: Layout) -> None:
        super().__init__()
        self.layout, self.weight = layout, create_parameter(spec, layout)
        self.own_width = tensor_parallel_shard(spec, layout).slices[0]

    def forward(self, hidden: Tensor, places: np.ndarray) -> Tensor:
        """From the tokens at these places of one packed row to [places, classes], on every rank."""
        hidden = mappings.copy_to_tensor_parallel(hidden, self.layout)
        owners, places = np.divmod(places, hidden.shape[1])  # among the context-parallel ranks
        is_own = ops.to_device(owners[:, None] == self.layout.sep.rank).astype("float32")
        logits = self.own_logits(rows_at(hidden, places)).astype("float32")
        return mappings.reduce_over_model(logits * is_own, self.layout)

    def own_logits(self, hidden: Tensor) -> Tensor:
        """From [rows, width] to this rank's term of [rows, classes]."""
        with zero.gathered(self.weight, self.layout) as weight:
            return ops.linear(hidden[:, self.own_width], weight)
