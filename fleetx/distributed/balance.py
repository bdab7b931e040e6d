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
from paddle import Tensor

from fleetx import ops
from fleetx.distributed.mappings import with_backward
from fleetx.distributed.mesh import Layout
from fleetx.ops.moe import Numbers
from fleetx.ops.runtime import assigned


class TokenSamples(NamedTuple):
    of_tokens: Numbers  # the number of each token's sample in the micro-batch; -1 for padding
    size: int  # the number of samples
    targets: Numbers | None = None  # each sample's count, unless it is that of its tokens


@dataclass
class Balance:
    """What the routers find in one forward pass."""

    scale: Tensor | None  # the loss's gradient, or None if it gets none
    losses: list[tuple[Tensor, float]] = field(default_factory=list)  # each a sum and its count
    loads: dict[str, Numbers] = field(default_factory=dict)  # each expert's tokens, by router

    def add(
        self,
        layer_name: str,
        probabilities: Tensor,
        chosen: Numbers,
        samples: TokenSamples,
        layout: Layout,
        blocks: int,
    ) -> Tensor:
        """Returns the probabilities, whose gradient gains that of the mean loss of `blocks`."""
        experts, is_real = probabilities.shape[1], samples.of_tokens >= 0
        slots = (samples.of_tokens[:, None] * experts + chosen)[is_real].ravel()
        counts = np.bincount(slots, minlength=samples.size * experts).reshape(-1, experts)
        self.loads[layer_name] = counts.sum(0)
        if layout.sep.size > 1:
            counts = layout.sep.all_reduce(ops.to_device(counts)).numpy()
        choices = counts.sum(1)
        weights = np.ones(samples.size)  # of a sample's tokens
        if samples.targets is not None:
            weights = samples.targets * chosen.shape[1] / choices
        slopes = (experts * (weights / choices)[:, None] * counts)[samples.of_tokens]
        slopes = ops.to_device((slopes * is_real[:, None]).astype(np.float32))
        total = (probabilities.detach() * slopes).sum()
        self.losses.append((total, float(weights[samples.of_tokens] @ is_real)))
        if self.scale is None or probabilities.stop_gradient:
            return probabilities
        # The tensor-parallel ranks add up their gradients of the router.
        added = slopes * (self.scale / (blocks * layout.mp.size))
        return with_backward(probabilities, lambda x: x, lambda gradient: gradient + added)


current: ContextVar[Balance | None] = ContextVar("balance", default=None)


def collecting(scale: Tensor | None) -> AbstractContextManager[Balance]:
    return assigned(current, Balance(scale))
