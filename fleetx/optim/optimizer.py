"""AdamW, Adam and SGD over this rank's share of the weights."""

from collections.abc import Iterator

import paddle
from paddle import Tensor

from fleetx.config.schema import OptimizerConfig
from fleetx.distributed.parameters.shard import Shard
from fleetx.distributed.parameters.weights import Weight
from fleetx.ops import optimizer as kernels
from fleetx.ops.optimizer import Rule


def rule_of(config: OptimizerConfig) -> Rule:
    if config.name == "SGD":
        return Rule.MOMENTUM if config.momentum else Rule.SGD
    return Rule.ADAM if config.name == "Adam" else Rule.ADAMW


class Optimizer:
    def __init__(self, config: OptimizerConfig, weights: list[Weight]) -> None:
        self.config, self.rule, self.weights = config, rule_of(config), weights
        self.updates = paddle.zeros([1], "int64")
        self._slots = [
            kernels.Slot(
                weight.values,
                [paddle.zeros_like(weight.values) for _ in self.rule.state_names],
                decays=weight.parameter.ndim > 1,  # not biases and norms
                copy=weight.copy,
            )
            for weight in weights
        ]

    def own_sum_squares(self, gradients: list[Tensor]) -> Tensor:
        """This rank's term of the squared global norm, in which every value counts once."""
        pairs = list(zip(self.weights, gradients, strict=True))
        counted = [gradient for weight, gradient in pairs if weight.is_primary]
        total = kernels.sum_squares(counted) if counted else paddle.zeros([1], "float64")
        if repeated := [gradient for weight, gradient in pairs if not weight.is_primary]:
            total += 0 * kernels.sum_squares(repeated)  # NaN if only this rank overflowed
        return total

    def step(
        self, gradients: list[Tensor], learning_rate: float, sum_squares: Tensor, divisor: Tensor
    ) -> None:
        """Applies `gradients / divisor`, clipped, unless `sum_squares` is not finite."""
        config = self.config
        hyperparameters = kernels.Hyperparameters(
            self.rule,
            learning_rate,
            beta1=config.momentum if config.name == "SGD" else config.beta1,
            beta2=config.beta2,
            epsilon=config.epsilon,
            weight_decay=config.weight_decay,
            clip_norm=config.grad_clip.clip_norm if config.grad_clip else 0.0,
        )
        scalars = kernels.Scalars(sum_squares, divisor, self.updates)
        kernels.step(self._slots, gradients, hyperparameters, scalars)

    def state(self) -> Iterator[tuple[Weight, Shard, Tensor]]:
        """Each state tensor, as a shard of the global `<weight's name>/<state's name>`."""
        for weight, slot in zip(self.weights, self._slots, strict=True):
            for name, tensor in zip(self.rule.state_names, slot.state, strict=True):
                yield weight, weight.shard.renamed(f"{weight.shard.name}/{name}"), tensor
