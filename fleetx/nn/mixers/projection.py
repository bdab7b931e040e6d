"""From a block's input to this rank's queries, keys and values."""

from dataclasses import replace
from itertools import pairwise

import paddle
from paddle import Tensor, nn

from fleetx import ops
from fleetx.distributed import mappings
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.placement import Placement, place
from fleetx.nn.layer import Layer
from fleetx.nn.linear import Linear
from fleetx.ops import Operand
from fleetx.spec.tensor import TensorSpec


class QkvProjection(Layer):
    """A key head's members are its queries, its key and its value. Ranks divide the heads.

    Where they cannot divide the key heads, they divide the projection's inputs instead, and one
    reduce-scatter gives each rank its queries with their keys and values. So no weight has copies.
    """

    def __init__(
        self,
        spec: TensorSpec,  # [width, key heads, members, head size]
        layout: Layout,
        is_fused: bool = True,
        is_gated: bool = False,  # a gate follows each query
        others: int = 2,  # members after those: a key and a value, one that is both, or none
    ) -> None:
        super().__init__()
        self.spec, self.layout, self.is_gated, self.others = spec, layout, is_gated, others
        _, key_heads, members, size = spec.shape
        self.splits_inputs = key_heads % layout.mp.size > 0
        if self.splits_inputs:
            spec = replace(spec, split_axis=0)
        else:
            key_heads //= layout.mp.size
        # Fused or not, the projections are slices of one tensor, so neither initial values nor
        # checkpoints depend on the choice.
        borders = [0, members] if is_fused else [0, *range(members - others, members + 1)]
        parts = [range(start, stop) for start, stop in pairwise(borders)]
        self.parts = nn.LayerList(Linear(spec, layout, (1, part)) for part in parts)
        self.part_shapes = [[0, 0, key_heads, len(part), size] for part in parts]
        if self.splits_inputs and spec.has_bias:
            for linear in self.parts:
                place(linear.bias, "mp", Placement.PARTIAL)

    def forward(self, x: Tensor | Operand) -> tuple[Tensor, Tensor | None]:
        """[batch, length, key heads, members, head size], and any gates as [batch, length, width].

        The members are the queries, and then a key and a value, unless the projection has neither.
        """
        heads = self._by_rows(x) if self.splits_inputs else self._by_columns(x)
        if not self.is_gated:
            return heads, None
        members = heads.shape[3]
        pairs_end = members - 2 if self.others else members  # of the queries with their gates
        without_gates = [*range(0, pairs_end, 2), *range(pairs_end, members)]
        heads, gates = ops.pick_members(heads, without_gates, range(1, pairs_end, 2))
        return heads, gates.flatten(2)

    def is_replayable(self) -> bool:
        return len(self.parts) == 1

    def _by_columns(self, x: Tensor | Operand) -> Tensor:
        has_one_use = len(self.parts) == 1 and self.parts[0].lora is None
        x = mappings.column_parallel_input(x, self.layout, has_one_use)
        return self._joined([linear(x) for linear in self.parts])

    def _by_rows(self, x: Tensor | Operand) -> Tensor:
        mp = self.layout.mp
        x = mappings.copy_to_tensor_parallel(x, self.layout).split(mp.size, axis=2)[mp.rank]
        share = float(mp.rank == 0)  # the sum must have the bias once
        terms = [p.matmul(x, None if p.bias is None else p.bias * share) for p in self.parts]
        return mappings.reduce_scatter_heads(self._joined(terms), mp)

    def _joined(self, parts: list[Tensor]) -> Tensor:
        parts = [x.reshape(shape) for x, shape in zip(parts, self.part_shapes, strict=True)]
        heads = parts[0] if len(parts) == 1 else paddle.concat(parts, axis=3)
        if self.others == 1:  # each key is also its value
            members = range(heads.shape[3])
            (heads,) = ops.pick_members(heads, [*members, members[-1]])
        return heads
