"""Causal self-attention."""

from functools import partial

import numpy as np
import paddle
from paddle import Tensor, nn

from fleetx import ops
from fleetx.distributed import mappings
from fleetx.distributed.mesh import Layout
from fleetx.nn.context import WHOLE_ROWS, Context
from fleetx.nn.layer import BiasPending, Layer
from fleetx.nn.linear import Linear, RowParallelLinear
from fleetx.nn.recompute import recomputed
from fleetx.spec.tensor import TensorSpec


class SelfAttention(Layer):
    """Tensor-parallel ranks divide the heads. The result is meant for a `Residual`."""

    def __init__(
        self,
        qkv: TensorSpec,  # [width, heads, 3, head size]
        out: TensorSpec,
        layout: Layout,
        *,
        dropout: float = 0.0,
        fuses_qkv: bool = True,
        flash: bool = True,
        recompute: str | None = None,
    ) -> None:
        super().__init__()
        self.site, self.layout = qkv.layer_name.rpartition(".")[0] or qkv.layer_name, layout
        self.dropout, self.flash, self.recompute = dropout, flash, recompute
        # Fused or not, the projections are slices of one tensor, so neither initial values nor
        # checkpoints depend on the choice.
        parts = [None] if fuses_qkv else [(1, kind) for kind in range(3)]
        self.qkv_proj = nn.LayerList(Linear(qkv, layout, part) for part in parts)
        self.out_proj = RowParallelLinear(out, layout)
        _, heads, kinds, head_size = qkv.shape
        self.part_shape = [0, 0, heads // layout.mp.size, kinds // len(parts), head_size]

    def forward(self, x: Tensor, context: Context = WHOLE_ROWS) -> BiasPending:
        attend = partial(self._attend, context=context)
        y = recomputed(attend, x) if self.recompute == "full_attn" else attend(x)
        return BiasPending(y, self.out_proj.bias)

    def _attend(self, x: Tensor, context: Context) -> Tensor:
        with mappings.tensor_parallel_input(x, self.layout) as x:
            parts = [project(x).reshape(self.part_shape) for project in self.qkv_proj]
        qkv = parts[0] if len(parts) == 1 else paddle.concat(parts, axis=3)
        qkv = mappings.ulysses_scatter_heads(qkv, self.layout.sep)
        core = partial(context.attend, self)
        y = recomputed(core, qkv) if self.recompute == "core_attn" else core(qkv)
        return self.out_proj(mappings.ulysses_gather_heads(y, self.layout.sep), add_bias=False)

    def dropout_mask(
        self, heads: int, samples: np.ndarray, queries: np.ndarray
    ) -> ops.DropoutMask | None:
        """For the `heads` that this rank attends with. The arrays broadcast to [batch, length]."""
        if not (self.training and self.dropout):
            return None
        first = (self.layout.mp.rank * self.layout.sep.size + self.layout.sep.rank) * heads
        own = np.arange(first, first + heads)[:, None]
        return ops.DropoutMask(self.dropout, self.site, samples[:, None], own, queries[:, None])

    def is_replayable(self) -> bool:
        return len(self.qkv_proj) == 1 and self.layout.sep.size == 1
