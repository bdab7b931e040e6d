"""One training step: the passes and the gradient reduction, and then the optimizer's update.

The first half changes nothing, so a preempted run can be saved while it is under way. Neither half
reads a value from the device, unless the optimizer is offloaded.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import paddle
from paddle import Tensor

from fleetx.checkpoint.loading import load_weight
from fleetx.checkpoint.source import TensorSource, read_shard
from fleetx.checkpoint.writer import Stored
from fleetx.common.console import log
from fleetx.distributed.device import on_gpu
from fleetx.distributed.gradient_reduction import GradientReducer
from fleetx.distributed.parameters import weights as weight_tools
from fleetx.distributed.parameters.shard import Shard
from fleetx.distributed.precision import replace_failed_ops
from fleetx.engine.local_model import Backward, LocalModel, MicroBatch, OnPass
from fleetx.engine.metrics import BatchMetrics, StepResult
from fleetx.engine.module import Module
from fleetx.engine.resume import RunState
from fleetx.ops.gpu.self_check import check_optimizer_ops
from fleetx.optim.offload import OffloadedOptimizer
from fleetx.optim.optimizer import LossScaler, Optimizer
from fleetx.spec.tensor import Origin


@dataclass(frozen=True)
class Gradients:
    """A batch's, summed over the whole job."""

    tensors: list[Tensor]
    loss: Tensor
    count: Tensor
    sum_squares: Tensor  # of all tensors; not finite if the step is to be skipped
    divisor: Tensor  # that makes them the mean loss's gradients
    metrics: BatchMetrics


class TrainStep(LocalModel):
    """The model with its optimizer."""

    def __init__(self, module: Module) -> None:
        wants_offload = module.config.distributed.sharding.sharding_offload
        if wants_offload and not on_gpu():
            log.info("sharding_offload changes nothing on a CPU, whose memory is the host's")
        super().__init__(module, offloads=wants_offload and on_gpu())
        self._trained = [weight for weight in self.weights if weight.is_trained]
        self._saved = [x for x in self.weights if x.info.origin is not Origin.FROZEN_BASE]
        if on_gpu():
            replace_failed_ops(self.layout.control, check_optimizer_ops(self.precision.weights))
        kind = OffloadedOptimizer if self.store.offloads else Optimizer
        self.optimizer = kind(module.config.optimizer, self.store, self.layout)
        self.scaler = LossScaler(self.precision.initial_loss_scale)
        self._reducer = GradientReducer(self.store, self.layout)
        self._skipped_in_a_row = paddle.zeros([1], "float64")
        self._buffers = [weight for weight in self._saved if weight.may_change_in_a_pass]
        self._buffer_copies: dict[str, Tensor] = {}
        self._written = self._share_of_the_checkpoint()
        trained = sum(weight.shard.size for weight in self._trained if weight.is_primary)
        stored = sum(shard.size for pieces in self.own_tensors() for shard, _ in pieces)
        self.own_checkpoint_bytes = 4 * stored
        own = [trained, self.own_checkpoint_bytes]
        sizes = self.layout.control.all_gather("the count of weights", own)
        self.trained_values, self.checkpoint_bytes = map(sum, zip(*sizes, strict=True))

    def compute_gradients(
        self, batches: Sequence[MicroBatch], tokens: int, on_pass: OnPass
    ) -> Gradients:
        """For a batch that has `tokens` tokens in the whole job."""
        # The true count of targets is known only at the end. Dividing by the tokens until then
        # keeps 16-bit gradients in range.
        scale = self.scaler.scale * (1 / tokens)
        backward = Backward(scale.astype("float32").reshape([]), self._reducer.backward_of)
        while True:
            self._reducer.expect(self.backward_passes(batches))
            metrics = self.run_passes(batches, backward, on_pass)
            if not self._reducer.must_repeat():
                break
            self._copy_buffers(paddle.full([1], False, "bool"))
        tensors = self._reducer.reduce()
        terms = paddle.concat([metrics.loss_and_count(), self.optimizer.own_sum_squares(tensors)])
        loss, count, squares = self.layout.world.all_reduce(terms).split(3)
        squares = squares + 0 * loss  # a loss that is not finite skips the step too
        self.store.await_updates()  # of weights that no pass used
        return Gradients(tensors, loss, count, squares, scale * count.clip(min=1), metrics)

    def apply_gradients(self, gradients: Gradients, learning_rate: float) -> StepResult:
        squares, divisor = gradients.sum_squares, gradients.divisor
        self.optimizer.step(gradients.tensors, learning_rate, squares, divisor)
        gradients.tensors.clear()
        self._reducer.discard()
        self.store.all_gather_updates()

        applied = squares.isfinite()
        self.scaler.update(applied)
        self.module.use_loads(gradients.metrics.loads, applied)
        self.module.after_update(applied)
        self._copy_buffers(applied)
        skipped = (~applied).astype("float64")
        self._skipped_in_a_row = (self._skipped_in_a_row + 1) * skipped

        scored = paddle.concat([gradients.loss, gradients.count])
        has_loss = gradients.loss.isfinite()
        scored = paddle.where(has_loss, scored, paddle.zeros_like(scored))
        gradients.metrics.discard_unless(has_loss.reshape([]))
        sums, norm = paddle.concat([scored, skipped]), squares.sqrt() / divisor
        return StepResult(sums, norm, self._skipped_in_a_row, gradients.metrics)

    def start(self) -> bool:
        """Returns whether the weights are pretrained."""
        source = self.initialize()
        self.module.after_update(paddle.full([1], False, "bool"))
        self._copy_buffers()
        return source is not None

    def load(self, source: TensorSource, state: RunState) -> None:
        self.optimizer.updates += state.updates
        self._skipped_in_a_row += state.skipped_in_a_row
        self.scaler.restore(state.loss_scaler)
        self.initialize(only_frozen_base=True)
        for _, shard, tensor in self.optimizer.state():
            weight_tools.write_values(tensor, read_shard(source, shard))
        self.load_weights(source)

    def load_weights(self, source: TensorSource) -> None:
        for weight in self._saved:
            load_weight(weight, source)
        weight_tools.require_equal_replicas(self._saved, self.layout)
        self.store.refresh()
        self._copy_buffers()

    def record_in(self, state: RunState) -> None:
        state.updates, state.loss_scaler = self.optimizer.updates.item(), self.scaler.state()
        state.skipped_in_a_row = int(self._skipped_in_a_row.item())

    def own_tensors(self) -> tuple[Stored, Stored]:
        """The pieces of the weights and of the optimizer's state that this rank saves."""

        def own(pieces: Iterable[tuple[weight_tools.Weight, Shard, Tensor]]) -> Stored:
            read = weight_tools.read_values
            return [(s, partial(read, x, s)) for _, s, x in pieces if s in self._written]

        weights = (
            (w, w.shard, self._buffer_copies.get(w.shard.name, w.values)) for w in self._saved
        )
        return own(weights), own(self.optimizer.state())

    def own_gradients(self, gradients: Gradients) -> Stored:
        """This rank's pieces of the mean loss's gradient, before clipping."""
        divisor = gradients.divisor.astype("float32")
        return [
            (weight.shard, partial(weight_tools.read_values, tensor / divisor, weight.shard))
            for weight, tensor in zip(self._trained, gradients.tensors, strict=True)
            if weight.is_primary
        ]

    def own_untrained(self, suffix: str) -> Stored:
        """This rank's pieces of the weights whose names end so, and which get no gradient."""
        return [
            (weight.shard, partial(weight_tools.read_values, weight.values, weight.shard))
            for weight in self._saved
            if weight.is_primary and not weight.is_trained and weight.shard.name.endswith(suffix)
        ]

    def _share_of_the_checkpoint(self) -> set[Shard]:
        """The shards that this rank writes.

        Its data-parallel replicas hold them too. From the largest down, each tensor goes to the
        replica that has the least to write so far.
        """
        pieces = [(weight, weight.shard) for weight in self._saved]
        pieces += [(weight, shard) for weight, shard, _ in self.optimizer.state()]
        own, loads_by_size = set(), dict[int, list[int]]()  # experts may have fewer replicas
        for weight, shard in sorted(pieces, key=lambda piece: -piece[1].size):
            if weight.copy_on <= {"replicas"}:
                replicas = weight.info.sees(self.layout).replicas
                loads = loads_by_size.setdefault(replicas.size, [0] * replicas.size)
                # Each replica's batch norms have statistics of their own.
                writer = 0 if weight.may_change_in_a_pass else loads.index(min(loads))
                loads[writer] += shard.size
                own |= {shard} if writer == replicas.rank else set()
        return own

    def _copy_buffers(self, applied: Tensor | None = None) -> None:
        """Passes change buffers, such as a batch norm's, so a save needs copies from before them.

        A skipped step's changes are undone, since they may not be finite either.
        """
        for weight in self._buffers:
            name, values = weight.shard.name, weight.values
            if applied is not None and values.is_floating_point():
                kept = paddle.where(applied.reshape([]), values, self._buffer_copies[name])
                paddle.assign(kept, values)
            self._buffer_copies[name] = values.clone()
