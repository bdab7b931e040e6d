"""AdamW, Adam, SGD and Muon over this rank's share of the weights."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

import paddle
from paddle import Tensor

from fleetx.common.console import log
from fleetx.config.schema import OptimizerConfig
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.shard import Shard
from fleetx.distributed.parameters.store import ParameterStore
from fleetx.distributed.parameters.weights import Weight
from fleetx.ops import optimizer as kernels
from fleetx.ops.optimizer import Rule
from fleetx.optim import muon

Item = TypeVar("Item")
_MUON_STATE = Rule.MOMENTUM.state_names


def rule_of(config: OptimizerConfig) -> Rule:
    """Under Muon, that of the weights which it leaves."""
    if config.name == "SGD":
        return Rule.MOMENTUM if config.momentum else Rule.SGD
    return Rule.ADAM if config.name == "Adam" else Rule.ADAMW


def state_names(config: OptimizerConfig) -> list[str]:
    return [*rule_of(config).state_names, *_MUON_STATE * (config.name == "Muon")]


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
        trained = (x for x in store.tensors if not x.parameter.stop_gradient)
        hidden = [x for x in trained if config.name == "Muon" and muon.is_hidden(x.info)]
        self._muon = (
            muon.Muon(self._of(weights, True), hidden, layout) if config.name == "Muon" else None
        )
        if self._muon and not hidden and layout.world.rank == 0:
            log.warning(
                "Muon finds no trained matrix with the role attention or mlp, so AdamW updates all"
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
        kernels.step(
            self._of(self._slots, False), self._of(gradients, False), hyperparameters, scalars
        )
        if self._muon:
            self._step_hidden(self._muon, self._of(gradients, True), hyperparameters, scalars)

    def state(self) -> Iterator[tuple[Weight, Shard, Tensor]]:
        """Each state tensor, as a shard of the global `<weight's name>/<state's name>`."""
        for weight, slot, names in zip(self.weights, self._slots, self._names, strict=True):
            for name, tensor in zip(names, slot.state, strict=True):
                yield weight, weight.shard.renamed(f"{weight.shard.name}/{name}"), tensor

    def _of(self, items: list[Item], hidden: bool) -> list[Item]:
        return [x for x, its in zip(items, self._is_hidden, strict=True) if its == hidden]

    @paddle.no_grad()
    def _step_hidden(
        self,
        rule: muon.Muon,
        gradients: list[Tensor],
        h: kernels.Hyperparameters,
        scalars: kernels.Scalars,
    ) -> None:
        """The host reads the norm, so that all ranks skip the collectives of a skipped step."""
        squares, divisor = paddle.concat([scalars.sum_squares, scalars.divisor]).tolist()
        if not math.isfinite(squares):
            return
        factor = min(
            1 / divisor, h.clip_norm / math.sqrt(squares) if h.clip_norm and squares else math.inf
        )
        slots, momentum = self._of(self._slots, True), self.config.momentum or muon.MOMENTUM
        rule.turn_into_updates(gradients, [slot.state[0] for slot in slots], factor, momentum)
        plain = kernels.Hyperparameters(Rule.SGD, h.learning_rate, weight_decay=h.weight_decay)
        one = paddle.ones([1], "float64")
        unscaled = kernels.Scalars(one, one, paddle.zeros_like(self.updates))
        kernels.step([replace(slot, state=[]) for slot in slots], gradients, plain, unscaled)
