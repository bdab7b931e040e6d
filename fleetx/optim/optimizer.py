"""AdamW, Adam, SGD and Muon over this rank's share of the weights, and float16's loss scaling."""

from collections.abc import Iterator
from typing import TypeVar

import paddle
from paddle import Tensor

from fleetx.common.console import log
from fleetx.config.optimizer_section import OptimizerConfig
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.shard import Shard
from fleetx.distributed.parameters.store import ParameterStore
from fleetx.distributed.parameters.weights import Weight
from fleetx.ops import optimizer as kernels
from fleetx.ops.optimizer import Rule
from fleetx.optim import muon

Item = TypeVar("Item")
_MUON_STATE = Rule.MOMENTUM.state_names
GROWTH_INTERVAL = 1000  # of the loss scale
_SMALLEST_SCALE, _LARGEST_SCALE = 1.0, 2.0**32


def rule_of(config: OptimizerConfig) -> Rule:
    """Under Muon, that of the weights which it leaves."""
    if config.name == "SGD":
        return Rule.MOMENTUM if config.momentum else Rule.SGD
    return Rule.ADAM if config.name == "Adam" else Rule.ADAMW


def state_names(config: OptimizerConfig) -> list[str]:
    return [*rule_of(config).state_names, *(_MUON_STATE if config.name == "Muon" else ())]


class Optimizer:
    def __init__(self, config: OptimizerConfig, store: ParameterStore, layout: Layout) -> None:
        """All ranks call this."""
        self.config, self.rule = config, rule_of(config)
        self.weights = weights = [weight for weight in store.weights if weight.is_trained]
        self.updates = paddle.zeros([1], "int64")
        self._is_hidden = [config.name == "Muon" and muon.is_hidden(x.info) for x in weights]
        self._names = [_MUON_STATE if x else self.rule.state_names for x in self._is_hidden]
        self._slots = [
            kernels.Slot(
                weight.values,
                [paddle.zeros_like(weight.values) for _ in names],
                decays=weight.parameter.ndim > 1,  # not biases and norms
                copy=weight.copy,
            )
            for weight, names in zip(weights, self._names, strict=True)
        ]
        self._muon = None
        if config.name == "Muon":
            trained = (x.info for x in store.tensors if not x.stop_gradient)
            hidden, momentum = [*filter(muon.is_hidden, trained)], config.momentum or muon.MOMENTUM
            self._muon = muon.Muon(self._of(weights, True), hidden, layout, momentum)
            if not hidden and layout.world.rank == 0:
                log.warning(
                    "Muon finds no trained matrix with the role attention or mlp, so AdamW "
                    "updates all"
                )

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
        hyperparameters = self._hyperparameters(learning_rate)
        scalars = kernels.Scalars(sum_squares, divisor, self.updates)
        kernels.step(
            self._of(self._slots, False), self._of(gradients, False), hyperparameters, scalars
        )
        if self._muon:
            slots = self._of(self._slots, True)
            self._muon.step(slots, self._of(gradients, True), hyperparameters, scalars)

    def state(self) -> Iterator[tuple[Weight, Shard, Tensor]]:
        """Each state tensor, as a shard of the global `<weight's name>/<state's name>`."""
        for weight, slot, names in zip(self.weights, self._slots, self._names, strict=True):
            for name, tensor in zip(names, slot.state, strict=True):
                yield weight, weight.shard.renamed(f"{weight.shard.name}/{name}"), tensor

    def _hyperparameters(self, learning_rate: float) -> kernels.Hyperparameters:
        config = self.config
        return kernels.Hyperparameters(
            self.rule,
            learning_rate,
            beta1=config.momentum if config.name == "SGD" else config.beta1,
            beta2=config.beta2,
            epsilon=config.epsilon,
            weight_decay=config.weight_decay,
            clip_norm=config.grad_clip.clip_norm if config.grad_clip else 0.0,
        )

    def _of(self, items: list[Item], hidden: bool) -> list[Item]:
        return [x for x, its in zip(items, self._is_hidden, strict=True) if its == hidden]


class LossScaler:
    """Halves the scale after an overflow, and doubles it after a long run without one.

    It lives on the device, so that no step waits for it. With `initial` None the scale stays 1, as
    float32 and bfloat16 want it.
    """

    def __init__(self, initial: float | None) -> None:
        self.is_dynamic = initial is not None
        self.scale = paddle.full([1], initial or 1.0, "float64")
        self._good_steps = paddle.zeros([1], "float64")

    def update(self, finite: Tensor) -> None:
        if not self.is_dynamic:
            return
        good_steps = (self._good_steps + 1) * finite.astype("float64")
        grows = good_steps >= GROWTH_INTERVAL
        scale = paddle.where(grows, self.scale * 2, self.scale)
        self.scale = paddle.where(finite, scale, scale / 2).clip(_SMALLEST_SCALE, _LARGEST_SCALE)
        self._good_steps = good_steps * (~grows).astype("float64")

    def state(self) -> dict[str, float] | None:
        if not self.is_dynamic:
            return None
        return {"scale": self.scale.item(), "good_steps": self._good_steps.item()}

    def restore(self, state: dict[str, float] | None) -> None:
        if self.is_dynamic and state:
            self.scale = paddle.full([1], state["scale"], "float64")
            self._good_steps = paddle.full([1], state["good_steps"], "float64")
