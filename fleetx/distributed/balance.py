"""The balance loss of an MoE, which every pipeline stage adds to its own backward pass.

For one sample it is E x the sum over the experts of f P, where f is an expert's share of the
sample's choices and P its mean probability. So it is 1 at an even load. A sample weighs as much as
its targets do. Nothing depends on other samples, and so on how a batch is divided.
"""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from fleetx import ops
from fleetx.distributed.mappings import with_backward
from fleetx.distributed.mesh import Layout
from fleetx.ops import routing
from fleetx.ops.moe import Numbers
from fleetx.ops.runtime import assigned
from fleetx.spec.block import MoeSpec

_LEAST_SUM = 1e-20  # of a token's sigmoids


class TokenSamples(NamedTuple):
    of_tokens: Numbers  # the number of each token's sample in the micro-batch; -1 for padding
    size: int  # the number of samples
    targets: Numbers | None = None  # each sample's count, unless it is that of its tokens
    rows: Numbers | None = None  # of the scores, for each token, if several tokens have one


@dataclass
class Balance:
    """What the routers find in one forward pass."""

    scale: Tensor | None  # the loss's gradient, or None if it gets none
    is_training: bool
    losses: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # each a sum and its count
    loads: dict[str, Tensor] = field(default_factory=dict)  # each expert's tokens, by router

    def add(
        self,
        layer_name: str,
        scores: Tensor,
        chosen: Tensor,
        samples: TokenSamples,
        layout: Layout,
        blocks: int,
        rule: MoeSpec,
    ) -> Tensor:
        """Returns the scores, whose gradient gains that of the mean loss of `blocks`."""
        experts, is_real = rule.num_experts, samples.of_tokens >= 0
        # Padding is one more sample, which is then left out.
        of_tokens = ops.to_device(np.where(is_real, samples.of_tokens, samples.size))
        rows = None if samples.rows is None else ops.to_device(samples.rows)
        chosen = chosen if rows is None else chosen.gather(rows)
        slots = chosen + (of_tokens * experts).unsqueeze(1)
        counts = routing.count(slots, (samples.size + 1) * experts).reshape([-1, experts])[:-1]
        load = counts.sum(0)
        self.loads[layer_name] = self.loads[layer_name] + load if layer_name in self.loads else load

        own_counts = counts.astype("float64")
        counts = layout.sep.all_reduce(own_counts.clone()) if layout.sep.size > 1 else own_counts
        choices = counts.sum(1, keepdim=True)
        weights = paddle.ones_like(choices)  # of a sample's tokens
        if samples.targets is not None:
            targets = samples.targets[:, None] * np.float64(rule.top_k)
            weights = ops.to_device(targets) / choices
        slopes = (weights / choices * experts * counts).astype("float32")
        slopes = paddle.concat([slopes, paddle.zeros([1, experts])]).gather(of_tokens)
        if rows is not None:
            slopes = paddle.zeros(scores.shape).index_add(rows, 0, slopes)
        terms = scores.detach() * slopes
        if rule.is_sigmoid:  # the probabilities are the scores over their sum
            sums = scores.detach().sum(1, keepdim=True).clip(min=_LEAST_SUM)
            terms = terms.sum(1, keepdim=True) / sums
            slopes = (slopes - terms) / sums
        self.losses.append((terms.sum(), (weights * own_counts).sum() / rule.top_k))
        if self.scale is None or scores.stop_gradient:
            return scores
        # The tensor-parallel ranks add up their gradients of the router.
        added = slopes * (self.scale / (blocks * layout.mp.size))
        return with_backward(scores, lambda x: x, lambda gradient: gradient + added)


current: ContextVar[Balance | None] = ContextVar("balance", default=None)


def collecting(scale: Tensor | None, is_training: bool) -> AbstractContextManager[Balance]:
    return assigned(current, Balance(scale, is_training))
