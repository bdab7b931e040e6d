"""What attention applies to each head: RoPE, the norms of queries and keys, and sinks."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import paddle
from paddle import Tensor

from fleetx import ops
from fleetx.distributed import mappings
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.placement import Placement, create_parameter, place
from fleetx.nn.context import Context
from fleetx.nn.layer import Layer
from fleetx.ops import Operand
from fleetx.spec.rope import RopeSpec
from fleetx.spec.tensor import TensorSpec


class Rotary(Layer):
    """RoPE, after the norms of each head. It has no table, so positions cost nothing."""

    keeps_float32 = True

    def __init__(
        self,
        spec: RopeSpec,
        layout: Layout,
        qk_norms: Sequence[TensorSpec] = (),  # the queries' and the keys'
        epsilon: float = 1e-6,
        norms_values: bool = False,
        only_queries: bool = False,  # then only they have a norm
    ) -> None:
        super().__init__()
        self.rotation = ops.Rotation(
            spec.frequencies(),
            amplitude=spec.amplitude,
            epsilon=epsilon,
            gain=spec.gain,
            interleaved=spec.interleaved,
            norms_values=norms_values,
            only_queries=only_queries,
        )
        if border := spec.scaling and spec.scaling.border:  # LongRoPE
            long = spec.frequencies(is_long=True)
            self.rotation = self.rotation._replace(long_frequencies=long, border=border)
        norms = iter(_norm_weights(qk_norms, layout))
        self.q_norm, self.k_norm = next(norms, None), next(norms, None)

    def forward(self, qkv: Tensor, context: Context) -> Tensor | Operand:
        positions = context.rotary_positions()
        last_positions = context.last_positions() if self.rotation.border else None
        return ops.rope(qkv, positions, self.rotation, self.q_norm, self.k_norm, last_positions)

    def rotate_last(self, x: Tensor, context: Context) -> Tensor:
        """Rotates the last channels of x[batch, length, ..., dim], with no norm."""
        last_positions = context.last_positions() if self.rotation.border else None
        return ops.rope_last(x, context.rotary_positions(), self.rotation, last_positions)

    def is_replayable(self) -> bool:
        return True


class NormAcrossHeads(Layer):
    """One RMSNorm spans all queries, and one all keys. Each rank has the whole weights."""

    keeps_float32 = True

    def __init__(self, qk_norms: Sequence[TensorSpec], layout: Layout, epsilon: float) -> None:
        super().__init__()
        self.mp, self.epsilon = layout.mp, epsilon
        self.q_norm, self.k_norm = _norm_weights(qk_norms, layout)

    def forward(self, qkv: Tensor) -> Tensor:
        """For this tensor-parallel rank's heads."""
        if (mp := self.mp).size == 1:
            return ops.norm_across_heads(qkv, self.q_norm, self.k_norm, self.epsilon)
        # Ranks may share key heads. All heads then have as many copies, which keeps their mean.
        _, _, key_heads, members, size = qkv.shape
        weights = (
            self._own(self.q_norm, key_heads * (members - 2), size),
            self._own(self.k_norm, key_heads, size),
        )
        average = partial(mappings.average, group=mp)
        return ops.norm_across_heads(qkv, *weights, self.epsilon, average)

    def _own(self, weight: Tensor, heads: int, size: int) -> Tensor:
        copies = heads * self.mp.size * size // weight.shape[0]
        own = np.arange(self.mp.rank * heads, (self.mp.rank + 1) * heads) // copies
        with paddle.amp.auto_cast(enable=False):
            return weight.reshape([-1, size]).gather(ops.to_device(own)).flatten()

    def is_replayable(self) -> bool:
        return self.mp.size == 1


class Sinks(Layer):
    """One more score for each head's softmax. Its share of the attention adds no value."""

    keeps_float32 = True

    def __init__(self, spec: TensorSpec, layout: Layout) -> None:
        super().__init__()
        self.sep, self.weight = layout.sep, create_parameter(spec, layout)

    def forward(self) -> Tensor:
        """Those of the heads that this rank attends with."""
        if self.sep.size == 1:
            return self.weight
        with paddle.amp.auto_cast(enable=False):
            return self.weight.split(self.sep.size)[self.sep.rank]

    def is_replayable(self) -> bool:
        return self.sep.size == 1


def _norm_weights(specs: Sequence[TensorSpec], layout: Layout) -> list[Tensor]:
    weights = [create_parameter(spec, layout) for spec in specs]
    for weight in weights:  # each rank applies them to its own heads
        place(weight, "mp", Placement.PARTIAL)
    return weights
