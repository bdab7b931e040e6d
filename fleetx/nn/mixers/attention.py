"""Causal self-attention."""

from dataclasses import replace
from functools import partial

import numpy as np
import paddle
from paddle import Tensor, nn

from fleetx import ops
from fleetx.distributed import mappings
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.placement import Placement, place
from fleetx.nn.context import WHOLE_ROWS, Context
from fleetx.nn.layer import BiasPending, Layer
from fleetx.nn.linear import Linear, RowParallelLinear
from fleetx.nn.recompute import recomputed
from fleetx.nn.rope import Rotary
from fleetx.spec.tensor import TensorSpec


class SelfAttention(Layer):
    """Tensor-parallel ranks divide the heads. The result is meant for a `Residual`.

    Where they cannot divide the key heads, they divide the projection's inputs instead, and one
    reduce-scatter gives each rank its queries with their keys and values. So no weight has copies.
    """

    def __init__(
        self,
        qkv: TensorSpec,  # [width, key heads, queries per key head + 2, head size]
        out: TensorSpec,
        layout: Layout,
        *,
        rotary: Rotary | None = None,
        window: int | None = None,
        dropout: float = 0.0,
        fuses_qkv: bool = True,
        flash: bool = True,
        recompute: str | None = None,
    ) -> None:
        super().__init__()
        self.layer_name, self.layout = qkv.layer_name.rpartition(".")[0] or qkv.layer_name, layout
        self.window, self.dropout, self.flash, self.recompute = window, dropout, flash, recompute
        _, key_heads, members, size = qkv.shape
        self.splits_inputs = key_heads % layout.mp.size > 0
        if self.splits_inputs:
            qkv = replace(qkv, split_axis=0)
        else:
            key_heads //= layout.mp.size
        # Fused or not, the projections are slices of one tensor, so neither initial values nor
        # checkpoints depend on the choice.
        key = members - 2
        parts = (
            [range(members)]
            if fuses_qkv
            else [range(key), range(key, key + 1), range(key + 1, members)]
        )
        self.qkv_proj = nn.LayerList(Linear(qkv, layout, (1, part)) for part in parts)
        self.part_shapes = [[0, 0, key_heads, len(part), size] for part in parts]
        self.rotary, self.out_proj = rotary, RowParallelLinear(out, layout)
        for linear in self.qkv_proj if self.splits_inputs and qkv.has_bias else ():
            place(linear.bias, "mp", Placement.PARTIAL)

    def forward(self, x: Tensor, context: Context = WHOLE_ROWS) -> BiasPending:
        attend = partial(self._attend, context=context)
        y = recomputed(attend, x) if self.recompute == "full_attn" else attend(x)
        return BiasPending(y, self.out_proj.bias)

    def _attend(self, x: Tensor, context: Context) -> Tensor:
        qkv = mappings.ulysses_scatter_heads(self._project(x), self.layout.sep)
        core = partial(self._core, context=context)
        y = recomputed(core, qkv) if self.recompute == "core_attn" else core(qkv)
        return self.out_proj(mappings.ulysses_gather_heads(y, self.layout.sep), add_bias=False)

    def _core(self, qkv: Tensor, context: Context) -> Tensor:
        return context.attend(self, qkv if self.rotary is None else self.rotary(qkv, context))

    def _project(self, x: Tensor) -> Tensor:
        if not self.splits_inputs:
            has_one_use = len(self.qkv_proj) == 1 and self.qkv_proj[0].lora is None
            with mappings.tensor_parallel_input(x, self.layout, has_one_use) as x:
                return self._joined([linear(x) for linear in self.qkv_proj])
        mp = self.layout.mp
        x = mappings.copy_to_tensor_parallel(x, self.layout).split(mp.size, axis=2)[mp.rank]
        share = float(mp.rank == 0)  # the sum must have the bias once
        terms = [p.matmul(x, None if p.bias is None else p.bias * share) for p in self.qkv_proj]
        return mappings.reduce_scatter_heads(self._joined(terms), mp)

    def _joined(self, parts: list[Tensor]) -> Tensor:
        parts = [x.reshape(shape) for x, shape in zip(parts, self.part_shapes, strict=True)]
        return parts[0] if len(parts) == 1 else paddle.concat(parts, axis=3)

    def dropout_mask(
        self, heads: int, samples: np.ndarray, queries: np.ndarray
    ) -> ops.DropoutMask | None:
        """For the `heads` that this rank attends with. The arrays broadcast to [batch, length]."""
        if not (self.training and self.dropout):
            return None
        first = (self.layout.mp.rank * self.layout.sep.size + self.layout.sep.rank) * heads
        own = np.arange(first, first + heads)[:, None]
        return ops.DropoutMask(
            self.dropout, self.layer_name, samples[:, None], own, queries[:, None]
        )

    def is_replayable(self) -> bool:
        return len(self.qkv_proj) == 1 and self.layout.sep.size == 1
