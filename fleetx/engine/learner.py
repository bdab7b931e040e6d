"""The model with its optimizer: one update, and their place in a checkpoint."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import paddle
from paddle import Tensor

from fleetx.checkpoint.source import TensorSource, load_shards
from fleetx.checkpoint.writer import Stored
from fleetx.distributed import weights as weight_tools
from fleetx.distributed.gradients import GradientReducer
from fleetx.distributed.shard import Shard
from fleetx.engine.module import Module
from fleetx.engine.network import Network
from fleetx.engine.passes import MicroBatch, OnPass, Predictions
from fleetx.engine.resume import RunState
from fleetx.optim.loss_scaler import LossScaler
from fleetx.optim.optimizer import Optimizer


@dataclass(frozen=True)
class StepResult:
    """Device tensors, equal on all ranks. Reading one makes the host wait."""

    sums: Tensor  # the summed loss, the count of targets, and 1 if the update was skipped
    grad_norm: Tensor
    stop_requests: Tensor
    predictions: Predictions  # only this rank's


class Learner(Network):
    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self._trained = [weight for weight in self.weights if weight.is_trained]
        self._saved = [weight for weight in self.weights if not weight.spec.borrowed]
        self.optimizer = Optimizer(module.config.optimizer, self._trained)
        self.scaler = LossScaler(self.precision.initial_loss_scale)
        self._reducer = GradientReducer(self._trained, self.layout)

        trained = sum(weight.shard.size for weight in self._trained if weight.is_primary)
        stored = sum(shard.size for pieces in self.own_tensors() for shard, _ in pieces)
        sizes = self.layout.world.gather_json([trained, 4 * stored])
        self.trained_values, self.checkpoint_bytes = map(sum, zip(*sizes, strict=True))

    def start(self) -> None:
        self.initialise()
        self.module.after_update(paddle.full([1], False, "bool"))

    def load(self, source: TensorSource, state: RunState) -> None:
        self.optimizer.updates += state.updates
        self.scaler.restore(state.loss_scaler)
        self.initialise(only_borrowed=True)
        load_shards(source, [(weight.shard, weight.values) for weight in self._saved])
        load_shards(source, [(shard, tensor) for _, shard, tensor in self.optimizer.state()])
        weight_tools.refresh_parameters(self._saved, self.layout)

    def record_in(self, state: RunState) -> None:
        state.updates, state.loss_scaler = self.optimizer.updates.item(), self.scaler.state()

    def own_tensors(self) -> tuple[Stored, Stored]:
        """The pieces of the weights and of the optimizer's state that this rank saves."""

        def own(pieces: Iterable[tuple[weight_tools.Weight, Shard, Tensor]]) -> Stored:
            read = weight_tools.read_values
            return [(s, partial(read, x, s)) for weight, s, x in pieces if weight.is_primary]

        return own((w, w.shard, w.values) for w in self._saved), own(self.optimizer.state())

    def update(
        self,
        batches: Sequence[MicroBatch],
        tokens: int,
        learning_rate: float,
        on_pass: OnPass = lambda done: None,
        wants_stop: bool = False,
    ) -> StepResult:
        """One step on a batch of `tokens` tokens over the whole job."""
        # The true count of targets is known only at the end. Dividing by the tokens until then
        # keeps 16-bit gradients in range.
        scale = self.scaler.scale * (1 / tokens)

        def after_pass(done: float) -> None:
            self._reducer.after_pass()
            on_pass(done)

        self._reducer.expect(self.passes.count(batches))
        try:
            tally = self.passes.train(batches, scale.astype("float32").reshape([]), after_pass)
        except BaseException:
            self._reducer.discard()
            raise
        gradients = self._reducer.collect()
        stop = paddle.full([1], wants_stop, "float64")
        terms = paddle.concat([tally.sums(), self.optimizer.own_sum_squares(gradients), stop])
        loss, count, squares, stop = self.layout.world.sum_(terms).split(4)
        squares = squares + 0 * loss  # a loss that is not finite skips the step too
        divisor = scale * count.clip(min=1)
        weight_tools.await_updates(self._trained)  # of weights that no pass used
        self.optimizer.step(gradients, learning_rate, squares, divisor)
        del gradients
        self._reducer.discard()
        weight_tools.share_updates(self._trained, self.layout)
        finite = squares.isfinite()
        self.scaler.update(finite)
        self.module.after_update(finite)
        sums = paddle.concat([loss, count, (~finite).astype("float64")])
        return StepResult(sums, squares.sqrt() / divisor, stop, tally.predictions)
