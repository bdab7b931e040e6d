"""The training loop."""

import math
import signal
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fleetx.checkpoint.writer import Contents, write_checkpoint
from fleetx.common.console import log
from fleetx.config.schema import Split
from fleetx.distributed.device import on_gpu
from fleetx.engine import output
from fleetx.engine.course import Course
from fleetx.engine.learner import Learner, StepResult
from fleetx.engine.module import Module
from fleetx.engine.profiling import profiling
from fleetx.engine.reporting import Reporter
from fleetx.engine.reporting.progress import ProgressDisplay
from fleetx.engine.reporting.records import metrics_of
from fleetx.engine.reporting.settings import log_settings
from fleetx.engine.reporting.window import Window
from fleetx.engine.resume import Best
from fleetx.engine.scoring import score, scored_count
from fleetx.engine.stopping import StepAbandonedError, catching_stop_signals
from fleetx.optim.schedules import learning_rate


@dataclass(frozen=True)
class Outcome:
    step: int
    losses: dict[str, float]  # the last reported, by split; only on rank 0
    checkpoint: Path
    best_checkpoint: Path | None
    stop_signal: int  # 0 if the run came to its end
    metrics: dict[str, dict[str, float]]  # the module's own, likewise by split


class Trainer:
    def __init__(self, module: Module) -> None:
        self.module, self.config, self.world = module, module.config, module.layout.world
        self.course = course = Course(module)
        self.state = course.start.model_copy()
        self.reporter: Reporter | None = None  # only rank 0 has one
        self.saved_step: int | None = None
        self.learner = Learner(module)
        log_settings(course, self.learner)
        if course.stored:
            log.info(f"resuming from {course.stored.folder}")
            self.learner.load(course.stored, self.state)
        else:
            self.learner.start()

    def run(self) -> Outcome:
        state, course = self.state, self.course
        with ExitStack() as stack:
            if self.world.on_first(lambda: self._open_outputs(stack)):
                self.saved_step = state.step
            self.progress = stack.enter_context(ProgressDisplay(state.step, course.last_step))
            self.stop = stack.enter_context(catching_stop_signals())
            self.window = Window(state.unreported, self.module)
            if not self._is_finished():
                self._train()
            elif course.stored:
                log.info(f"step {state.step} is already done; allow more steps or epochs to go on")
            elif "eval" in course.data:
                self._validate()
            self._save()
            if self._is_finished() and "test" in course.data and not self._is_tested():
                self._evaluate("test")
        latest = self.reporter.latest if self.reporter else {}
        return Outcome(
            state.step,
            {split: r["loss"] for split, r in latest.items() if r["loss"] is not None},
            course.series.path(state.step),
            course.series.path(state.best.step) if state.best else None,
            0 if self._is_finished() else self.stop.signal or signal.SIGTERM,
            {split: metrics_of(record) for split, record in latest.items()},
        )

    def _train(self) -> None:
        state, course = self.state, self.course
        with (
            closing(course.training_batches()) as batches,
            profiling(self.config.profiler, self.world.rank) as after_step,
        ):
            for batch, micro_batches in batches:
                rate = learning_rate(self.config.optimizer.lr, state.step + 1, course.last_step)
                tokens = course.data["train"].token_count(batch)
                self.progress.within_step(state.step, 0)
                try:
                    result = self.learner.update(
                        micro_batches, tokens, rate, self._after_pass, bool(self.stop.signal)
                    )
                except StepAbandonedError:
                    return
                state.step, state.samples = state.step + 1, course.timeline.after(batch)
                self.window.add(result, tokens)
                after_step()

                reports = self._is_finished() or _due(state.step, self.config.engine.logging_freq)
                if reports:
                    self._report_training(result, rate)
                self._validate_and_save_if_due()
                # Asking a GPU makes the host wait, so it is asked only when it reports anyway.
                if (reports or not on_gpu()) and result.stop_requests.item():
                    return

    def _after_pass(self, fraction: float) -> None:
        self.progress.within_step(self.state.step, fraction)
        if self.stop.signal and self.world.size == 1:  # several ranks must agree on a step
            raise StepAbandonedError

    def _validate_and_save_if_due(self) -> None:
        engine, step = self.config.engine, self.state.step
        epochs, into_epoch = divmod(self.state.samples, self.course.timeline.epoch_size)
        by_epoch = engine.run_mode == "epoch"
        ended_epoch = epochs if by_epoch and not into_epoch else None
        validates = self._is_finished() or _due(ended_epoch if by_epoch else step, engine.eval_freq)
        is_best = validates and "eval" in self.course.data and self._validate()
        saving = engine.save_load
        if is_best or _due(step, saving.save_steps) or _due(ended_epoch, saving.save_epoch):
            self._save()

    def _is_finished(self) -> bool:
        return self.course.last_step is not None and self.state.step >= self.course.last_step

    def _is_tested(self) -> bool:
        latest = self.reporter.latest if self.reporter else {}
        return self.world.on_first(lambda: latest.get("test", {}).get("step") == self.state.step)

    def _report_training(self, result: StepResult, rate: float) -> None:
        record = self.window.take() | {
            "lr": rate,
            "grad_norm": result.grad_norm.item(),
            "loss_scale": self.learner.scaler.scale.item(),
            "epoch": self.state.samples / self.course.timeline.epoch_size,
        }
        self.progress.show_loss(record["loss"])
        self._report("train", record)

    def _report(self, split: Split, record: dict[str, Any]) -> None:
        if self.reporter:
            self.reporter.report({"split": split, "step": self.state.step, **record})

    def _evaluate(self, split: Split) -> dict[str, Any]:
        with self.window.paused():
            samples, on_progress = self.course.data[split], partial(self.progress.within, split)
            scores = score(self.learner, split, samples, on_progress)
            self._report(split, scores)
        return scores

    def _validate(self) -> bool:
        """Returns whether this step is the best so far on these samples."""
        scores, best, samples = self._evaluate("eval"), self.state.best, self.course.data["eval"]
        if scores["loss"] is None or not math.isfinite(scores["loss"]):
            return False
        data = samples.identity() | {"scored": scored_count(self.config, "eval", samples)}
        now = Best(step=self.state.step, loss=scores["loss"], data=data)
        if name := self.module.best_metric:
            now.data["metric"] = name
            now.metric = scores[name] if math.isfinite(scores[name]) else None
        is_best = best is None or best.data != now.data or now.merit > best.merit
        self.state.best = now if is_best else best
        return is_best

    def _save(self) -> None:
        state, series = self.state, self.course.series
        if self.saved_step == state.step:
            return
        with self.window.paused():
            self.learner.record_in(state)
            state.unreported = self.window.sums.tolist()
            if self.reporter:
                self.reporter.sync()
            weights, optimizer = self.learner.own_tensors()
            config, assets = self.config.as_dict(), self.module.assets()
            contents = Contents(weights, optimizer, state.model_dump(), config, assets)
            write_checkpoint(series.path(state.step), contents, self.world)
            self.saved_step = state.step
            if self.world.rank == 0:
                best = state.best.step if state.best else None
                series.prune(self.config.engine.save_load.keep_last, best)
        log.info(f"saved {series.path(state.step)}")

    def _open_outputs(self, stack: ExitStack) -> bool:
        """Returns whether the folder has a checkpoint of the step that the run starts from."""
        folder, step, series = (
            output.output_folder(self.config),
            self.state.step,
            self.course.series,
        )
        is_saved = step in series.paths()
        if not (is_saved and self._is_finished()):
            keep_last = self.config.engine.save_load.keep_last
            output.require_space(folder, self.learner.checkpoint_bytes, keep_last)
        series.clear_after(step)
        output.write_config(folder, self.config)
        reporter = Reporter(folder, step if is_saved else -1, self.course.last_step)
        self.reporter = stack.enter_context(closing(reporter))
        return is_saved


def _due(count: int | None, every: int | None) -> bool:
    return count is not None and every is not None and every > 0 and count % every == 0
