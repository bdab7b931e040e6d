"""An MoE's experts, on the ranks that hold them."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import paddle
from paddle import Tensor

from fleetx import ops
from fleetx.distributed import zero
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.placement import Placement, place
from fleetx.nn.layer import Layer
from fleetx.nn.linear import Linear
from fleetx.ops.experts import MlpWeights, grouped_mlp
from fleetx.ops.moe import Indices, Numbers
from fleetx.spec.block import Tensors
from fleetx.spec.feed_forward import MlpSpec


class Expert(Layer):
    """An MLP, or a tensor-parallel rank's term of it."""

    def __init__(self, spec: MlpSpec, tensors: Tensors, name: str, layout: Layout) -> None:
        super().__init__()
        self.layout = layout
        self.activation = ops.Activation(spec.activation, spec.is_gated, spec.clamp)
        up, down = (tensors[f"{name}.{key}"] for key in ("linear1", "linear2"))
        if up.expert is not None:
            # Its rows may come from other ranks, so they have no place for a dropout mask.
            up, down = (replace(x, lora=x.lora and replace(x.lora, dropout=0)) for x in (up, down))
        self.up, self.down = Linear(up, layout), Linear(down, layout)
        if self.down.bias is not None:
            place(self.down.bias, "mp", Placement.PARTIAL)

    def forward(self, rows: Tensor | ops.Operand) -> Tensor:
        y = self.down.matmul_after(self.activation, self.up.matmul(rows), self.up.bias)
        return y if self.down.bias is None else ops.dropout_add(y, self._last_bias(), None, None)

    @property
    def is_plain(self) -> bool:
        """Whether its `weights` are all that it computes with."""
        return self.up.is_plain and self.down.is_plain

    def weights(self, stack: ExitStack) -> MlpWeights:
        """Under ZeRO-3 they last as long as the stack."""
        up, down = self.up.weight, self.down.weight
        if self.layout.zero_stage:
            up, down = (stack.enter_context(zero.gathered(x, self.layout)) for x in (up, down))
        return MlpWeights(up, self.up.bias, down, self._last_bias())

    def _last_bias(self) -> Tensor | None:
        """The sum over the tensor-parallel ranks must have it once."""
        bias, mp = self.down.bias, self.layout.mp
        return bias if bias is None or mp.size == 1 else bias * float(mp.rank == 0)


def run_experts(experts: Sequence[Expert], tokens: Tensor, ids: Indices, sizes: Numbers) -> Tensor:
    """Expert n takes the next sizes[n] rows of tokens[ids]. Other ids than theirs read zeros."""
    used = [experts[number] for number in np.flatnonzero(sizes).tolist()]
    sizes = sizes[sizes > 0]
    if isinstance(ids, np.ndarray) and used[0].is_plain:
        with ExitStack() as stack:
            mlps = [expert.weights(stack) for expert in used]
            return grouped_mlp(tokens, ids, sizes, mlps, used[0].activation)
    parts = ops.embedding(tokens, ids).split(sizes.tolist())
    return paddle.concat([expert(rows) for expert, rows in zip(used, parts, strict=True)])
