"""The feed-forward half of a block: an MLP, or an MoE.

An MoE's router sends each token to its top k of several MLPs, and drops none. Paddle's MoELayer
needs a GPU, and takes its balance loss over a rank's micro-batch.
"""

from dataclasses import replace

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn
from paddle.pir import Value

from fleetx import ops
from fleetx.common.errors import InputError, either
from fleetx.distributed import balance, mappings, zero
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.placement import Placement, create_parameter, place
from fleetx.nn.context import block_context
from fleetx.nn.layer import BiasPending, Layer
from fleetx.nn.linear import ColumnParallelLinear, Linear, RowParallelLinear
from fleetx.ops.activation import FUNCTIONS
from fleetx.ops.moe import Numbers, top_k
from fleetx.ops.runtime import amp
from fleetx.spec.block import Tensors
from fleetx.spec.feed_forward import ExpertsSpec
from fleetx.spec.tensor import TensorSpec


class MLP(Layer):
    """Two linear layers around an activation. The result is meant for a `Residual`.

    It is gated if `up` is [width, 2, inner], with the gate first. With `silu` that is SwiGLU.
    """

    def __init__(
        self, up: TensorSpec, down: TensorSpec, layout: Layout, activation: str = "gelu_new"
    ) -> None:
        if activation not in FUNCTIONS:
            raise InputError(f"MLP has no activation {activation!r}; use {either(FUNCTIONS)}")
        if up.split_axis != len(up.shape) - 1:
            raise InputError(f"MLP needs split_axis={len(up.shape) - 1} in the spec of {up.name}")
        super().__init__()
        self.layout, self.activation = layout, ops.Activation(activation, len(up.shape) == 3)
        self.up, self.down = ColumnParallelLinear(up, layout), RowParallelLinear(down, layout)

    def forward(self, x: Tensor | ops.Operand) -> BiasPending:
        y = self.down.matmul_after(self.activation, self.up(x, add_bias=False), self.up.bias)
        return BiasPending(mappings.reduce_from_tensor_parallel(y, self.layout), self.down.bias)

    def is_replayable(self) -> bool:
        return True


class Router(Layer):
    """In float32, since rounding would change its choices."""

    keeps_float32 = True

    def __init__(self, spec: TensorSpec, layout: Layout) -> None:
        super().__init__()
        self.layer_name, self.layout = spec.layer_name, layout
        self.weight = create_parameter(spec, layout)
        place(self.weight, "mp", Placement.PARTIAL)  # it weighs the ranks' partial results

    def forward(self, tokens: Tensor) -> Tensor:
        """[tokens, width] to the probabilities [tokens, experts]."""
        with zero.gathered(self.weight, self.layout) as weight:
            return F.softmax(ops.linear(tokens.astype("float32"), weight))


class Expert(Layer):
    """An MLP, or a tensor-parallel rank's term of it."""

    def __init__(self, up: TensorSpec, down: TensorSpec, layout: Layout, activation: str) -> None:
        super().__init__()
        self.activation = ops.Activation(activation, len(up.shape) == 3)
        # Its rows may come from other ranks, so they have no place for a dropout mask.
        up, down = (replace(x, lora=x.lora and replace(x.lora, dropout=0)) for x in (up, down))
        self.up, self.down = Linear(up, layout), Linear(down, layout)
        self.bias_share = float(layout.mp.rank == 0)  # the ranks' sum must have it once
        if self.down.bias is not None:
            place(self.down.bias, "mp", Placement.PARTIAL)

    def forward(self, rows: Tensor) -> Tensor:
        y = self.down.matmul_after(self.activation, self.up.matmul(rows), self.up.bias)
        if self.down.bias is None:
            return y
        return ops.dropout_add(y, self.down.bias * self.bias_share, None, None)


class MoE(Layer):
    """Expert-parallel ranks each hold some experts, and tensor-parallel ranks a part of each."""

    def __init__(self, spec: ExpertsSpec, tensors: Tensors, layout: Layout, blocks: int) -> None:
        """The balance loss is the mean of the whole model's `blocks` that have experts."""
        super().__init__()
        self.spec, self.layout, self.blocks = spec.moe, layout, blocks
        self.router, self.experts = Router(tensors["router"], layout), nn.LayerList()
        count = spec.moe.num_experts // layout.ep.size
        for expert in range(layout.ep.rank * count, (layout.ep.rank + 1) * count):
            up, down = (tensors[f"experts.{expert}.{key}"] for key in ("linear1", "linear2"))
            self.experts.append(Expert(up, down, layout, spec.activation))

    def forward(self, x: Tensor | ops.Operand) -> Tensor:
        if type(x) is Value:
            return self._traced(x)
        x = mappings.copy_to_tensor_parallel(x, self.layout)
        tokens = x.flatten(0, 1)
        with amp.in_float32():
            chosen, weights = self._route(tokens, *x.shape[:2])
        by_expert = ops.Grouping(chosen.ravel(), self._row_counts(chosen))
        rows = ops.embedding(tokens, by_expert.items // self.spec.top_k)  # padding reads as zeros
        run = self._run_on_their_ranks if self.layout.ep.size > 1 else self._run
        y = ops.combine(run(rows, by_expert.sizes), by_expert.places.reshape(chosen.shape), weights)
        return mappings.reduce_from_tensor_parallel(y.reshape(x.shape), self.layout)

    def _route(self, tokens: Tensor, batch: int, length: int) -> tuple[Numbers, Tensor]:
        """Each token's experts and their weights, as [tokens, top k]."""
        probabilities = self.router(tokens)
        # On the host, which has to know the counts anyway.
        chosen = top_k(probabilities.numpy(), self.spec.top_k)
        if collected := balance.current.get():
            samples = block_context.get().token_samples(batch, length, self.layout)
            probabilities = collected.add(
                self.router.layer_name, probabilities, chosen, samples, self.layout, self.blocks
            )
        places = chosen + self.spec.num_experts * np.arange(len(chosen))[:, None]
        weights = probabilities.flatten().gather(ops.to_device(places.ravel()))
        return chosen, self._normalized(weights.reshape(chosen.shape))

    def _normalized(self, weights: Tensor) -> Tensor:
        return weights / weights.sum(-1, keepdim=True) if self.spec.norm_topk_prob else weights

    def _row_counts(self, chosen: Numbers) -> Numbers:
        """Each expert's tokens, or one row of padding for some that have none.

        In training every expert gets a row. Backward then meets the same weights on every rank, and
        so starts their collectives in one order. And no rank's part of an all-to-all is empty.
        """
        counts = np.bincount(chosen.ravel(), minlength=self.spec.num_experts)
        if self.training:
            return np.maximum(counts, 1)
        by_rank = counts.reshape(self.layout.ep.size, -1)
        by_rank[~by_rank.any(1), 0] = 1
        return counts

    def _run(self, rows: Tensor, counts: Numbers) -> Tensor:
        """The grouped matmuls: each expert takes its consecutive rows."""
        used = np.flatnonzero(counts).tolist()
        parts = rows.split(counts[used].tolist())
        return paddle.concat([self.experts[n](x) for n, x in zip(used, parts, strict=True)])

    def _run_on_their_ranks(self, rows: Tensor, counts: Numbers) -> Tensor:
        ep, outgoing = self.layout.ep, counts.reshape(self.layout.ep.size, -1)
        incoming = ep.all_to_all(ops.to_device(outgoing)).numpy()  # [senders, own experts]
        sent, received = outgoing.sum(1).tolist(), incoming.sum(1).tolist()
        rows = mappings.exchange_rows(rows, ep, sent, received)
        experts = np.repeat(np.indices(incoming.shape)[1], incoming.ravel())
        by_expert = ops.Grouping(experts, incoming.sum(0))
        results = self._run(ops.embedding(rows, by_expert.items), by_expert.sizes)
        return mappings.exchange_rows(ops.embedding(results, by_expert.places), ep, received, sent)

    def _traced(self, x: Tensor) -> Tensor:
        """A static graph runs every expert, and weighs those that were not chosen with 0."""
        probabilities = self.router(x)
        chosen = F.one_hot(probabilities.topk(self.spec.top_k)[1], self.spec.num_experts).sum(-2)
        weights = self._normalized(probabilities * chosen).split(self.spec.num_experts, -1)
        return paddle.add_n([own * f(x) for own, f in zip(weights, self.experts, strict=True)])
