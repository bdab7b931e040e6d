"""An MoE's router, and the balancing of its load by a selection bias.

It computes in float32, since rounding would change its choices.
"""

from collections.abc import Mapping

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn

from fleetx import ops
from fleetx.distributed import balance, zero
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.placement import Placement, create_parameter, place
from fleetx.nn.context import block_context
from fleetx.nn.layer import Layer
from fleetx.nn.norm import Norm
from fleetx.ops import routing
from fleetx.spec.block import Tensors
from fleetx.spec.feed_forward import ExpertsSpec
from fleetx.spec.tensor import TensorSpec

# The least sums of a token's chosen scores, as in transformers.
_LEAST_SIGMOIDS, _LEAST_PROBABILITY = 1e-20, 1e-12


def norm_of_all_tokens(spec: TensorSpec, layout: Layout, epsilon: float) -> Norm:
    """One behind a tensor-parallel input, where each rank computes a term of its gradient."""
    norm = Norm(spec, layout, epsilon)
    place(norm.weight, "mp", Placement.PARTIAL)
    return norm


class Gate(Layer):
    """A linear layer whose results weigh the tensor-parallel ranks' partial results."""

    keeps_float32 = True

    def __init__(self, spec: TensorSpec, layout: Layout) -> None:
        super().__init__()
        self.layer_name, self.layout = spec.layer_name, layout
        self.weight = create_parameter(spec, layout)
        self.bias = create_parameter(spec.bias, layout) if spec.bias else None
        for parameter in self.parameters():
            place(parameter, "mp", Placement.PARTIAL)

    def logits(self, tokens: Tensor) -> Tensor:
        with zero.gathered(self.weight, self.layout) as weight:
            return ops.linear(tokens.astype("float32"), weight, self.bias)


class Router(Gate):
    def __init__(self, spec: ExpertsSpec, tensors: Tensors, layout: Layout, blocks: int) -> None:
        """The balance loss is the mean of the whole model's `blocks` that have experts."""
        super().__init__(tensors["router"], layout)
        self.spec, self.blocks = spec.moe, blocks
        bias = tensors.get("selection_bias")
        self.selection_bias = create_parameter(bias, layout) if bias else None
        self.norm = self.expert_scale = None
        if spec.moe.stands_beside_mlp:
            self.norm = norm_of_all_tokens(tensors["router_norm"], layout, spec.norm.epsilon)
            self.expert_scale = create_parameter(tensors["expert_scale"], layout)
            place(self.expert_scale, "mp", Placement.PARTIAL)

    def forward(self, tokens: Tensor, batch: int, length: int) -> tuple[Tensor, Tensor]:
        """From [tokens, width] to each token's experts and their weights, as [tokens, top k]."""
        scores, experts = self._scores(tokens), self.spec.num_experts
        chosen = routing.choose(scores.detach(), self.selection_bias, self.spec)
        # A frozen model that an objective asks within a training pass has no part in the balance.
        if (collected := balance.current.get()) and collected.is_training == self.training:
            samples = block_context.get().token_samples(batch, length, self.layout)
            scores = collected.add(
                self.layer_name, scores, chosen, samples, self.layout, self.blocks, self.spec
            )
        places = chosen + ops.to_device(experts * np.arange(batch * length)[:, None])

        def of_chosen(values: Tensor) -> Tensor:
            return values.flatten().gather(places.flatten()).reshape(chosen.shape)

        weights = self._weights(of_chosen(scores))
        if self.expert_scale is None:
            return chosen, weights
        # No place is read twice, so a GPU adds up the gradient in a fixed order.
        return chosen, weights * of_chosen(self.expert_scale.expand(scores.shape))

    def all_weights(self, tokens: Tensor) -> Tensor:
        """[tokens, experts], with 0 for the experts that a token has not chosen."""
        scores = self._scores(tokens)
        chosen = routing.choose(scores, self.selection_bias, self.spec)
        weights = self._weights(scores * F.one_hot(chosen, self.spec.num_experts).sum(1))
        return weights if self.expert_scale is None else weights * self.expert_scale

    def _scores(self, tokens: Tensor) -> Tensor:
        if self.norm is None:
            logits = self.logits(tokens)
        else:
            logits = self.logits(self.norm(tokens.astype("float32"))) * tokens.shape[-1] ** -0.5
        return (routing.sigmoid if self.spec.is_sigmoid else F.softmax)(logits)

    def _weights(self, scores: Tensor) -> Tensor:
        spec = self.spec
        if spec.norm_topk_prob:
            total = scores.sum(-1, keepdim=True)
            if spec.is_sigmoid:
                total = total + _LEAST_SIGMOIDS
            elif spec.has_selection_bias:  # else the largest probability is among them
                total = total.clip(min=_LEAST_PROBABILITY)
            scores = scores / total
        return scores if spec.routed_scaling_factor == 1 else scores * spec.routed_scaling_factor


class SelectionBiases:
    """Those of this rank's routers. It moves them towards an even load, outside all passes."""

    def __init__(self, model: nn.Layer, layout: Layout, rate: float) -> None:
        routers = (layer for layer in model.sublayers() if isinstance(layer, Router))
        self._biases = {
            x.layer_name: x.selection_bias for x in routers if x.selection_bias is not None
        }
        self._layout, self._rate = layout, rate

    def update(self, loads: Mapping[str, Tensor], applied: Tensor) -> None:
        """From this rank's tokens for each expert. Sums of integers are the same in any layout."""
        if not self._biases:
            return
        own = [
            loads[name] if name in loads else paddle.zeros(bias.shape, "int64")
            for name, bias in self._biases.items()
        ]
        layout, counts = self._layout, paddle.stack(own)
        counts = layout.replicas.all_reduce(layout.sharding.all_reduce(counts))
        below_mean = counts.sum(1, keepdim=True) - counts * counts.shape[1]
        steps = below_mean.astype("float32").sign() * applied.astype("float32") * self._rate
        for bias, step in zip(self._biases.values(), steps.unbind(), strict=True):
            paddle.assign(bias + step, bias.detach())
