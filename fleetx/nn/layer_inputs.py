"""Per-layer embeddings: each block gets a short vector for each token, in a branch of its own.

Tensor parallelism divides only the table. The matrices are a fiftieth of the blocks', so every rank
has them whole, and they need no collective.
"""

import math

import numpy as np
from paddle import Tensor

from fleetx import ops
from fleetx.distributed.mesh import Layout
from fleetx.nn.embedding import VocabParallelEmbedding
from fleetx.nn.layer import Layer, mark_sequence_parallel
from fleetx.nn.linear import Linear
from fleetx.nn.norm import Norm
from fleetx.spec.block import Tensors
from fleetx.spec.feed_forward import LayerInputSpec


class LayerEmbedding(Layer):
    """Makes all blocks' inputs, from a second table and a projection of the token's embedding."""

    def __init__(self, tensors: Tensors, layout: Layout, epsilon: float) -> None:
        super().__init__()
        projection, norm = tensors["layer_projection"], tensors["layer_norm"]
        self.words = VocabParallelEmbedding(tensors["layer_words"], layout)
        self.projection, self.size = Linear(projection, layout), norm.size
        # The norm's input is divided by the root of the width, which matters only beside epsilon.
        self.norm = Norm(norm, layout, epsilon * projection.shape[0])
        mark_sequence_parallel(self, layout)

    def forward(self, tokens: np.ndarray, embedded: Tensor) -> Tensor:
        """[batch, length, blocks x size]."""
        rows = _times(self.words(tokens), math.sqrt(self.size))
        width = rows.shape[-1]
        by_block = [0, 0, width // self.size, self.size]  # a 0 keeps the axis
        projected = self.projection(embedded).reshape(by_block)
        both = self.norm.close_branch(rows.reshape(by_block), projected)
        return _times(both, math.sqrt(1 / 2)).reshape([0, 0, width])


class LayerInput(Layer):
    """The branch in which the hidden states gate a block's input."""

    def __init__(self, spec: LayerInputSpec, tensors: Tensors, layout: Layout) -> None:
        super().__init__()
        self.gate, self.out = (Linear(tensors[x], layout) for x in ("input_gate", "input_proj"))
        self.activation = ops.Activation(spec.activation, gated=True)

    def forward(self, x: Tensor, layer_input: Tensor) -> Tensor:
        both = ops.join_channels(self.gate(x), layer_input)
        return self.out.matmul_after(self.activation, both, None)

    def is_replayable(self) -> bool:
        return True


def _times(x: Tensor, factor: float) -> Tensor:
    return ops.dropout_add(x, None, None, None, factor)
