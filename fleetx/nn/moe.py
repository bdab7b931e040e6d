"""A mixture of experts. Its router sends each token to its top k of several MLPs, and drops none.

Paddle's MoELayer needs a GPU, and takes its balance loss over a rank's micro-batch.
"""

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.pir import Value

from fleetx import ops
from fleetx.distributed import mappings
from fleetx.distributed.mesh import Layout
from fleetx.nn.experts import Expert, run_experts
from fleetx.nn.layer import Layer
from fleetx.nn.norm import Norm
from fleetx.nn.router import Gate, Router, norm_of_all_tokens
from fleetx.ops import routing
from fleetx.ops.moe import Numbers, repeated
from fleetx.ops.runtime import amp, native
from fleetx.spec.block import Tensors
from fleetx.spec.feed_forward import ExpertsSpec


class MoE(Layer):
    """Expert-parallel ranks each hold some experts, and tensor-parallel ranks a part of each."""

    def __init__(self, spec: ExpertsSpec, tensors: Tensors, layout: Layout, blocks: int) -> None:
        """`blocks` counts those of the whole model that have experts."""
        super().__init__()
        self.spec, self.layout = spec.moe, layout
        self.router = Router(spec, tensors, layout, blocks)
        count = spec.moe.num_experts // layout.ep.size
        own = range(layout.ep.rank * count, (layout.ep.rank + 1) * count)
        self.experts = nn.LayerList(Expert(spec, tensors, f"experts.{n}", layout) for n in own)
        self._experts = list(self.experts)  # Paddle's look-up is slow
        self.shared = Expert(spec.shared, tensors, "shared", layout) if spec.shared else None
        self.shared_gate = (
            Gate(tensors["shared_gate"], layout) if "shared_gate" in tensors else None
        )

    def forward(self, x: Tensor | ops.Operand) -> Tensor:
        if type(x) is Value:
            return self._traced(x)
        x = mappings.column_parallel_input(x, self.layout)
        tokens = ops.tensor_of(x).flatten(0, 1)
        with amp.in_float32():
            chosen, weights = self.router(tokens, *x.shape[:2])
        y = self._routed(tokens, chosen, weights)
        if self.shared is not None:
            y = ops.dropout_add(self._gated(self.shared(x).flatten(0, 1), tokens), None, y, None)
        return mappings.reduce_from_tensor_parallel(y.reshape(x.shape), self.layout)

    def _routed(self, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        ep = self.layout.ep
        # [expert-parallel ranks, experts]. Nothing else has to reach a GPU's host.
        counts = ep.all_gather(routing.count(chosen, self.spec.num_experts)).numpy()
        sizes = self._with_padding(counts)
        groups = chosen.numpy().ravel() if native.serves(tokens) else chosen.flatten()
        by_expert = ops.Grouping(groups, counts[ep.rank], sizes[ep.rank])
        ids = by_expert.items // self.spec.top_k
        if ep.size == 1:
            rows = run_experts(self._experts, tokens, ids, sizes[0])
        else:
            rows = self._run_on_their_ranks(ops.embedding(tokens, ids), sizes)
        return ops.combine(rows, by_expert.places.reshape(chosen.shape), weights)

    def _with_padding(self, counts: Numbers) -> Numbers:
        """Each expert's tokens, or one row of padding for some that have none.

        In training every expert gets a row. Backward then meets the same weights on every rank, and
        so starts their collectives in one order. And no rank's part of an all-to-all is empty.
        """
        if self.training:
            return np.maximum(counts, 1)
        by_holder = counts.reshape(-1, len(self._experts)).copy()
        by_holder[~by_holder.any(1), 0] = 1
        return by_holder.reshape(counts.shape)

    def _run_on_their_ranks(self, rows: Tensor, sizes: Numbers) -> Tensor:
        ep = self.layout.ep
        sizes = sizes.reshape(ep.size, ep.size, -1)  # [sender, holder, the holder's experts]
        incoming = sizes[:, ep.rank]
        sent, received = sizes[ep.rank].sum(1).tolist(), incoming.sum(1).tolist()
        rows = mappings.exchange_rows(rows, ep, sent, received)
        labels, totals = np.indices(incoming.shape)[1].ravel(), incoming.sum(0)
        experts = repeated(labels, incoming.ravel(), on_host=native.serves(rows))
        by_expert = ops.Grouping(experts, totals, totals)
        results = run_experts(self._experts, rows, by_expert.items, totals)
        return mappings.exchange_rows(ops.embedding(results, by_expert.places), ep, received, sent)

    def _gated(self, shared: Tensor, tokens: Tensor) -> Tensor:
        if self.shared_gate is None:
            return shared
        with amp.in_float32():
            gates = routing.sigmoid(self.shared_gate.logits(tokens))
        if native.serves(shared):  # Paddle is slow to sum the gradient of a broadcast
            return ops.combine(shared, np.arange(shared.shape[0])[:, None], gates)
        return shared * gates.astype(shared.dtype)

    def _traced(self, x: Tensor) -> Tensor:
        """A static graph runs every expert, and weighs those that were not chosen with 0."""
        tokens = x.reshape([-1, x.shape[-1]])
        terms = self._terms_of_all(tokens, tokens)
        if self.shared is not None:
            terms.append(self._gated(self.shared(tokens), tokens))
        return _summed_as(x, terms)

    def _terms_of_all(self, tokens: Tensor, inputs: Tensor) -> list[Tensor]:
        """The router reads `tokens`, and the experts `inputs`."""
        weights = self.router.all_weights(tokens).split(self.spec.num_experts, -1)
        return [own * expert(inputs) for own, expert in zip(weights, self._experts, strict=True)]


class MoEBesideMlp(MoE):
    """The router, the experts and the shared MLP each norm the residual stream for themselves.

    The two results are normed apart too, so tensor parallelism has to add up each.
    """

    def __init__(self, spec: ExpertsSpec, tensors: Tensors, layout: Layout, blocks: int) -> None:
        super().__init__(spec, tensors, layout, blocks)
        epsilon = spec.norm.epsilon
        self.shared_norm = norm_of_all_tokens(tensors["shared_norm"], layout, epsilon)
        self.experts_norm = norm_of_all_tokens(tensors["experts_norm"], layout, epsilon)
        self.shared_post_norm = Norm(tensors["shared_post_norm"], layout, epsilon)
        self.experts_post_norm = Norm(tensors["experts_post_norm"], layout, epsilon)

    def forward(self, x: Tensor | ops.Operand) -> Tensor:
        assert self.shared is not None
        x = mappings.copy_to_tensor_parallel(x, self.layout)
        results = self.shared(self.shared_norm(x)), self._of_experts(x)
        shared, routed = (mappings.reduce_from_tensor_parallel(y, self.layout) for y in results)
        return self.experts_post_norm.close_branch(self.shared_post_norm(shared), routed)

    def _of_experts(self, x: Tensor) -> Tensor:
        tokens = x.reshape([-1, x.shape[-1]])
        inputs = self.experts_norm(tokens)
        if type(x) is Value:
            return _summed_as(x, self._terms_of_all(tokens, inputs))
        with amp.in_float32():
            chosen, weights = self.router(tokens, *x.shape[:2])
        return self._routed(inputs, chosen, weights).reshape(x.shape)


def _summed_as(x: Tensor, terms: list[Tensor]) -> Tensor:
    """In a static graph, from [tokens, width] to the shape of x."""
    return paddle.add_n(terms).reshape([paddle.shape(x)[0], -1, x.shape[-1]])
