"""The model with its optimizer: one update, one evaluation, and their place in a checkpoint."""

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
from fleetx.distributed.startup import on_gpu
from fleetx.engine.module import Module
from fleetx.engine.passes import MicroBatch, OnPass, Passes
from fleetx.engine.pipeline_passes import PipelinePasses
from fleetx.engine.precision import Precision
from fleetx.engine.resume import RunState
from fleetx.ops import randomness
from fleetx.optim.loss_scaler import LossScaler
from fleetx.optim.optimizer import Optimizer


@dataclass(frozen=True)
class StepResult:
    """Device tensors, equal on all ranks. Reading one makes the host wait."""

    sums: Tensor  # the summed loss, the count of targets, and 1 if the update was skipped
    grad_norm: Tensor
    stop_requests: Tensor


class Learner:
    def __init__(self, module: Module) -> None:
        config, self.layout, self.module = module.config, module.layout, module
        self.precision = Precision(config.engine.mix_precision, on_gpu())
        randomness.seed_paddle(config.global_.seed)
        module.model = module.build_model()
        cast = self.precision.cast_weights if self.precision.has_masters else None
        self.weights = weight_tools.collect_weights(module.model, self.layout, cast)
        self._trained = [weight for weight in self.weights if weight.is_trained]
        self.optimizer = Optimizer(config.optimizer, self._trained)
        self.scaler = LossScaler(self.precision.initial_loss_scale)
        self._reducer = GradientReducer(self._trained, self.layout)
        self._passes = (PipelinePasses if self.layout.pp.size > 1 else Passes)(
            module, self.precision
        )

        trained = sum(weight.shard.size for weight in self._trained if weight.is_primary)
        stored = sum(shard.size for pieces in self.own_tensors() for shard, _ in pieces)
        sizes = self.layout.world.gather_json([trained, 4 * stored])
        self.trained_values, self.checkpoint_bytes = map(sum, zip(*sizes, strict=True))

    def initialise(self) -> None:
        if source := self.module.initial_weights():
            load_shards(source, [(weight.shard, weight.values) for weight in self.weights])
        else:
            weight_tools.initialise(self.weights, self.module.config.global_.seed)
        weight_tools.refresh_parameters(self.weights, self.layout)

    def load(self, source: TensorSource, state: RunState) -> None:
        self.optimizer.updates += state.updates
        self.scaler.restore(state.loss_scaler)
        load_shards(source, [(weight.shard, weight.values) for weight in self.weights])
        load_shards(source, [(shard, tensor) for _, shard, tensor in self.optimizer.state()])
        weight_tools.refresh_parameters(self.weights, self.layout)

    def record_in(self, state: RunState) -> None:
        state.updates, state.loss_scaler = self.optimizer.updates.item(), self.scaler.state()

    def own_tensors(self) -> tuple[Stored, Stored]:
        """The pieces of the weights and of the optimizer's state that this rank saves."""

        def own(pieces: Iterable[tuple[weight_tools.Weight, Shard, Tensor]]) -> Stored:
            read = weight_tools.read_values
            return [(s, partial(read, x, s)) for weight, s, x in pieces if weight.is_primary]

        return own((w, w.shard, w.values) for w in self.weights), own(self.optimizer.state())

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
            self._reducer.drop_whole_gradient()
            on_pass(done)

        try:
            sums = self._passes.train(batches, scale.astype("float32").reshape([]), after_pass)
        except BaseException:
            self._reducer.discard()
            raise
        gradients = self._reducer.collect()
        stop = paddle.full([1], wants_stop, "float64")
        terms = paddle.concat([sums, self.optimizer.own_sum_squares(gradients), stop])
        loss, count, squares, stop = self.layout.world.sum_(terms).split(4)
        squares = squares + 0 * loss  # a loss that is not finite skips the step too
        divisor = scale * count.clip(min=1)
        self.optimizer.step(gradients, learning_rate, squares, divisor)
        del gradients
        self._reducer.discard()
        weight_tools.share_updates(self._trained, self.layout)
        finite = squares.isfinite()
        self.scaler.update(finite)
        sums = paddle.concat([loss, count, (~finite).astype("float64")])
        return StepResult(sums, squares.sqrt() / divisor, stop)

    @paddle.no_grad()
    def evaluate(self, batches: Iterable[Sequence[MicroBatch]]) -> float:
        """The mean loss per target."""
        self.module.model.eval()
        try:
            sums = sum(map(self._passes.evaluate, batches), paddle.zeros([2], "float64"))
        finally:
            self.module.model.train()
        loss, count = self.layout.world.sum_(sums).tolist()
        return loss / count if count else float("nan")
