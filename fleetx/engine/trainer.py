"""The training loop."""

import math
import signal
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from fleetx.checkpoint.series import Series
from fleetx.checkpoint.writer import Contents, write_checkpoint
from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.config.batches import batch_sizes
from fleetx.config.schema import Split
from fleetx.data.batching import Timeline
from fleetx.data.prefetch import prefetched
from fleetx.data.samples import Samples
from fleetx.distributed.startup import on_gpu
from fleetx.engine import output
from fleetx.engine.learner import Learner, StepResult
from fleetx.engine.module import Module
from fleetx.engine.passes import MicroBatch, read_micro_batches
from fleetx.engine.profiling import profiling
from fleetx.engine.reporting import Reporter, settings
from fleetx.engine.reporting.progress import ProgressDisplay
from fleetx.engine.reporting.window import Window
from fleetx.engine.resume import Best, RunState, find_resume_point
from fleetx.engine.stopping import StepAbandonedError, catching_stop_signals
from fleetx.optim.optimizer import rule_of
from fleetx.optim.schedules import learning_rate


@dataclass(frozen=True)
class Outcome:
    step: int
    losses: dict[str, float]  # the last reported, by split; only on rank 0
    checkpoint: Path
    best_checkpoint: Path | None
    stop_signal: int  # 0 if the run came to its end


class Trainer:
    def __init__(self, module: Module) -> None:
        """Does all that can refuse a run before it changes anything in the output folder."""
        self.module, self.config, self.world = module, module.config, module.layout.world
        self.engine, self.folder = self.config.engine, output.output_folder(self.config)
        self.series = Series.of_output(self.folder)
        splits: list[Split] = ["train"]
        splits += ["eval"] if self.engine.eval_freq and self.engine.eval_freq > 0 else []
        splits += ["test"]
        limits = {"train": -1, "eval": self.engine.eval_iters, "test": self.engine.test_iters}
        built = {split: module.build_data(split) for split in splits if limits[split]}
        self.data: dict[Split, Samples] = {split: x for split, x in built.items() if x}
        self.timeline = self._timeline()

        identity = self._identity()
        stored = find_resume_point(self.engine.save_load, self.series, identity, self.world)
        self.state = RunState(**stored.manifest.state) if stored else RunState(identity=identity)
        self.resumed_from = stored.folder if stored else None
        self.last_step = self._last_step()
        self.learner = Learner(module)
        self._log_settings()
        if stored:
            self.learner.load(stored)
            self.learner.optimizer.updates += self.state.updates
            self.learner.scaler.restore(self.state.loss_scaler)
        else:
            self.learner.initialise()
        best = self.state.best
        if best and best.step not in self.series.paths():  # it lies in another run's folder
            self.state.best = None

    def run(self) -> Outcome:
        state = self.state
        with ExitStack() as stack:
            self._open_outputs(stack)
            self.stop = stack.enter_context(catching_stop_signals())
            self.window = Window(
                state.unreported, self.module.layout, self.module.flops_per_token()
            )
            if self.last_step is None or state.step < self.last_step:
                self._train_steps()
            elif self.resumed_from:
                log.info(f"step {state.step} is already done; raise Engine.max_steps to go on")
            elif "eval" in self.data:
                self._validate()
            self._save()
            finished = self.last_step is not None and state.step >= self.last_step
            if finished and "test" in self.data and not self._is_tested():
                self._evaluate("test", self.engine.test_iters)
            latest = self.reporter.latest if self.reporter else {}
        return Outcome(
            state.step,
            {
                split: math.nan if record["loss"] is None else record["loss"]
                for split, record in latest.items()
            },
            self.series.path(state.step),
            self.series.path(state.best.step) if state.best else None,
            0 if finished else self.stop.signal or signal.SIGTERM,
        )

    def _train_steps(self) -> None:
        state, engine, size = self.state, self.engine, self.timeline.epoch_size
        steps = None if self.last_step is None else self.last_step - state.step
        batches = self._read("train", islice(self._train_batches(), steps))
        with closing(batches), profiling(self.config.profiler, self.world.rank) as after_step:
            for batch, micro_batches in batches:
                rate = learning_rate(self.config.optimizer.lr, state.step + 1, self.last_step)
                tokens = len(batch) * self.data["train"].tokens_per_sample
                self.progress.within_step(state.step, 0)
                try:
                    result = self.learner.update(
                        micro_batches, tokens, rate, self._after_pass, bool(self.stop.signal)
                    )
                except StepAbandonedError:
                    return
                state.step, state.samples = state.step + 1, self.timeline.after(batch)
                self.window.add(result, tokens)
                after_step()

                is_last = state.step == self.last_step
                ends_epoch = engine.run_mode == "epoch" and state.samples % size == 0
                epoch = state.samples // size if ends_epoch else None
                reports = is_last or _due(state.step, engine.logging_freq)
                if reports:
                    self._report_training(result, rate)
                clock = epoch if engine.run_mode == "epoch" else state.step
                improved = False
                if "eval" in self.data and (is_last or _due(clock, engine.eval_freq)):
                    improved = self._validate()
                saving = engine.save_load
                if (
                    improved
                    or _due(state.step, saving.save_steps)
                    or _due(epoch, saving.save_epoch)
                ):
                    self._save()
                # Asking a GPU makes the host wait, so it is asked only when it reports anyway.
                if (reports or not on_gpu()) and result.stop_requests.item():
                    return

    def _after_pass(self, fraction: float) -> None:
        self.progress.within_step(self.state.step, fraction)
        if self.stop.signal and self.world.size == 1:  # several ranks must agree on a step
            raise StepAbandonedError

    def _train_batches(self) -> Iterator[range]:
        batch = self.timeline.batch_at(self.state.samples)
        while True:
            yield batch
            batch = self.timeline.batch_at(batch.stop)

    def _read(self, split: Split, batches: Iterator[range]) -> Any:
        micro_size = batch_sizes(self.config, split).micro

        def read(batch: range) -> tuple[range, list[MicroBatch]]:
            layout = self.module.layout
            return batch, read_micro_batches(self.data[split], batch, micro_size, layout)

        return prefetched(read, batches, self.config.data.section(split).loader.num_workers)

    def _report_training(self, result: StepResult, rate: float) -> None:
        record = self.window.take() | {
            "lr": rate,
            "grad_norm": result.grad_norm.item(),
            "loss_scale": self.learner.scaler.scale.item(),
            "epoch": self.state.samples / self.timeline.epoch_size,
        }
        self.progress.show_loss(record["loss"])
        self._report("train", record)

    def _report(self, split: Split, record: dict[str, Any]) -> None:
        if self.reporter:
            self.reporter.report({"split": split, "step": self.state.step, **record})

    def _evaluate(self, split: Split, iterations: int) -> float:
        """Scores the same samples every time, each once."""
        size, count = batch_sizes(self.config, split).whole, len(self.data[split])
        count = count if iterations < 0 else min(count, iterations * size)
        ranges = (range(start, min(start + size, count)) for start in range(0, count, size))

        def with_progress() -> Iterator[list[MicroBatch]]:
            for batch, micro_batches in self._read(split, ranges):
                self.progress.within(split, batch.start / count)
                yield micro_batches

        with self.window.paused():
            loss = self.learner.evaluate(with_progress())
            self._report(split, {"loss": loss})
        return loss

    def _validate(self) -> bool:
        """Returns whether this step is the best so far."""
        loss, best = self._evaluate("eval", self.engine.eval_iters), self.state.best
        scored = self.engine.eval_iters * batch_sizes(self.config, "eval").whole
        data = self.data["eval"].identity() | {"limit": max(scored, -1)}
        improved = loss < (best.loss if best and best.data == data else float("inf"))
        if improved:
            self.state.best = Best(step=self.state.step, loss=loss, data=data)
        return improved

    def _is_tested(self) -> bool:
        def look() -> bool:
            assert self.reporter
            return self.reporter.latest.get("test", {}).get("step") == self.state.step

        return self.world.on_first(look)

    def _save(self) -> None:
        state, path = self.state, self.series.path(self.state.step)
        if self.saved_step == state.step:
            return
        with self.window.paused():
            state.updates = self.learner.optimizer.updates.item()
            state.loss_scaler = self.learner.scaler.state()
            state.unreported = self.window.sums.tolist()
            if self.reporter:
                self.reporter.sync()
            contents = Contents(
                *self.learner.own_tensors(),
                state.model_dump(),
                self.config.as_dict(),
                self.module.assets(),
            )
            write_checkpoint(path, contents, self.world)
            self.saved_step = state.step
            if self.world.rank == 0:
                self.series.prune(self.engine.save_load.keep_last, state.best and state.best.step)
        log.info(f"saved {path}")

    def _open_outputs(self, stack: ExitStack) -> None:
        step = self.state.step
        own = [shard.size for stored in self.learner.own_tensors() for shard, _ in stored]
        checkpoint_bytes = 4 * sum(self.world.gather_json(sum(own)))
        self.reporter: Reporter | None = None

        def prepare() -> bool:
            output.require_space(self.folder, checkpoint_bytes, self.engine.save_load.keep_last)
            self.series.clear_after(step)
            output.write_config(self.folder, self.config)
            is_saved = step in self.series.paths()
            reporter = Reporter(self.folder, step if is_saved else -1, self.last_step)
            self.reporter = stack.enter_context(closing(reporter))
            return is_saved

        self.saved_step = step if self.world.on_first(prepare) else None
        self.progress = stack.enter_context(ProgressDisplay(step, self.last_step))

    def _timeline(self) -> Timeline:
        if "train" not in self.data:
            raise InputError(f"{self.config.model.module} has no training samples")
        count, size = len(self.data["train"]), batch_sizes(self.config, "train").whole
        if self.engine.run_mode == "step":
            return Timeline(count, size)
        drop_last = self.config.data.train.sampler.drop_last
        if drop_last and count < size:
            raise InputError(
                f"Data.Train.sampler.drop_last leaves nothing of {count} samples in batches of {size}"
            )
        return Timeline(count, size, self.engine.num_train_epochs, drop_last)

    def _last_step(self) -> int | None:
        left, limit = self.timeline.steps_left(self.state.samples), self.engine.max_steps
        ends = [] if left is None else [self.state.step + left]
        return min(ends + ([] if limit is None or limit < 0 else [limit]), default=None)

    def _identity(self) -> dict[str, Any]:
        data = self.data["train"].identity()
        return {
            "Model.module": self.config.model.module,
            **self.module.identity(),
            **{f"training data, {key}": value for key, value in data.items()},
            "Global.seed": self.config.global_.seed,
            "optimizer state": list(rule_of(self.config.optimizer).state_names),
        }

    def _log_settings(self) -> None:
        precision, samples = self.learner.precision, self.data["train"]
        own = sum(w.shard.size for w in self.learner.weights if w.is_primary and w.is_trained)
        count = sum(self.world.gather_json(own))
        steps = "no limit" if self.last_step is None else f"{self.last_step:,}"
        if self.timeline.epochs is not None:
            limited = self.last_step == self.engine.max_steps
            steps += " (Engine.max_steps)" if limited else f" ({self.timeline.epochs:g} epochs)"
        rows = {
            **self.module.describe(),
            "parameters": f"{count:,} ({count / 1e6:,.1f}M)",
            **{f"{split} data": data.describe() for split, data in self.data.items()},
            "batch": settings.describe_batch(self.config, samples.tokens_per_sample),
            "steps": steps,
            **settings.describe_optimizer(self.config),
            "device": settings.describe_device(str(precision)),
            "seed": str(self.config.global_.seed),
            "output": str(self.folder),
        }
        log.info(settings.table(rows))
        if self.engine.mix_precision.enable and not precision.is_mixed:
            log.info("mixed precision needs a GPU, so this run uses float32")
        if self.resumed_from:
            log.info(f"resuming from {self.resumed_from}")


def _due(count: int | None, every: int | None) -> bool:
    return count is not None and every is not None and every > 0 and count % every == 0
