"""The training loop."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

from fleetx.checkpoint.reader import Checkpoint
from fleetx.common.console import log, outliving_the_terminal
from fleetx.common.errors import BetweenStepsError, InputError, counted
from fleetx.common.heartbeat import heartbeat
from fleetx.common.machine import uses_kernels
from fleetx.config import Config
from fleetx.config.data_section import Split
from fleetx.distributed.control.agreement import agree
from fleetx.distributed.device import on_gpu
from fleetx.distributed.startup import started
from fleetx.engine import output
from fleetx.engine.callbacks import Callback, Callbacks, Event, Outcome, StopReason
from fleetx.engine.evaluation import InitialPass, InitialPassStoppedError, evaluate, scored_data
from fleetx.engine.metrics import StepResult, TrainingMetrics, profiling
from fleetx.engine.module import Module
from fleetx.engine.preemption import TIME_IS_UP, PreemptionHandler
from fleetx.engine.preflight import preflight
from fleetx.engine.reporting.records import Record, metrics_of, scores_of
from fleetx.engine.reporting.reporter import ProgressDisplay, Reporter
from fleetx.engine.reporting.settings import log_settings
from fleetx.engine.resume import Validation, changed_settings
from fleetx.engine.saving import Saver
from fleetx.engine.schedule import TrainingSchedule, read_data
from fleetx.engine.train_step import Gradients, TrainStep
from fleetx.ops.runtime import native

OnGradients = Callable[[int, TrainStep, Gradients], None]  # of a step, before its update


def run_training(
    build_module: type[Module],
    config: Config,
    on_gradients: OnGradients | None = None,
    callbacks: Sequence[Callback] = (),
    began: float | None = None,
) -> Outcome:
    """`began` is the `time.monotonic()` from which `Engine.max_time` counts."""
    with (
        outliving_the_terminal(),
        started(config, watches_one_process=True) as layout,
        output.claimed(config.output_folder, layout.control) as folder,
    ):
        module = build_module(config.model_copy(deep=True), layout)  # a user's may assign to it
        limit = config.engine.max_seconds
        deadline = (began or time.monotonic()) + limit if limit else None
        return Trainer(module, folder, deadline, on_gradients, callbacks).run()


class Trainer:
    def __init__(
        self,
        module: Module,
        folder: output.OutputFolder,
        deadline: float | None,
        on_gradients: OnGradients | None,
        callbacks: Sequence[Callback],
    ) -> None:
        self.module, self._folder, self._on_gradients = module, folder, on_gradients
        data = read_data(module)
        checked = preflight(module, data["train"])
        self.config = module.config = checked.config
        self.control = module.layout.control
        self.schedule = schedule = TrainingSchedule(module, data)
        self.state = schedule.start.model_copy()
        self.reporter: Reporter | None = None  # only rank 0 has one
        self.train_step = TrainStep(module)
        self._initial_pass = InitialPass(self.train_step, folder, deadline)
        self.preemption = PreemptionHandler(self.control, deadline)
        self.callbacks = Callbacks(callbacks, self.control)
        self._stop_reason: StopReason | None = None
        self.saver = Saver(
            self.train_step,
            folder,
            schedule,
            self.preemption.request,
            lambda step, path: self.callbacks.add(Event("save", step, checkpoint=path)),
        )
        log_settings(schedule, self.train_step, checked.estimate)
        own_flops = module.flops_per_token()
        self._flops_per_token = checked.flops_per_token if own_flops is None else own_flops
        module.progress = schedule.progress_at(self.state)

    def run(self) -> Outcome:
        state, schedule = self.state, self.schedule
        resumed = schedule.resumed.folder if schedule.resumed else None
        try:
            self.module.use_initial_weights(schedule.data, self._initial_pass, resumed)
        except InitialPassStoppedError as stopped:
            log.info("the scores so far are kept, and the same command goes on from them")
            return self._outcome(stopped.signal, resumed)
        self._load()
        with self.preemption, ExitStack() as stack:
            self.control.on_first("the opening of the reports", lambda: self._open_outputs(stack))
            self.progress = ProgressDisplay(state.step, schedule.last_step)
            stack.enter_context(self.progress.bars)
            self.metrics = TrainingMetrics(self.module, self._flops_per_token, state.unreported)
            try:
                stop_signal = self.preemption.run(
                    self._run_or_save, partial(self._save, False), self.saver.expected_seconds
                )
            except Exception:
                with suppress(Exception):
                    self.saver.wait()  # a checkpoint that is under way is worth having
                raise
        self.callbacks.deliver()
        if self.callbacks.error:
            raise self.callbacks.error
        if stop_signal == TIME_IS_UP and state.step == schedule.start.step:
            log.warning("Engine.max_time left no time for a step; raise it")
        if shortfall := state.shortfall():
            log.warning(shortfall)
        return self._outcome(stop_signal, schedule.checkpoints.path(state.step))

    def _load(self) -> None:
        """No rank takes a step before all have loaded the same state, and plan the same run."""
        state, schedule = self.state, self.schedule
        if resumed := schedule.resumed:
            log.info(f"resuming from {resumed.folder}")
            if changes := changed_settings(resumed, self.config):
                log.info("\n".join(["these settings differ from the checkpoint's:", *changes]))
            self.train_step.load(resumed, state)
        else:
            is_pretrained = self.train_step.start()
            state.owes_validation = is_pretrained or schedule.ends_at(state)
        state.owes_validation &= "eval" in schedule.data
        start = {
            **state.model_dump(exclude={"identity"}),
            "the last step": schedule.last_step,
            "Global.micro_batch_size": self.config.global_.micro_batch_size,
            # Else replicas would drift apart. GPUs have agreed in their self-check.
            "the use of fleetx's kernels": uses_kernels() if on_gpu() else native.available(),
        }
        agree(self.control, "the start of the run", start)

    def _open_outputs(self, stack: ExitStack) -> None:
        folder, schedule, state = self._folder, self.schedule, self.state
        folder.require_own()
        schedule.checkpoints.tidy()
        if not (schedule.start_is_saved and schedule.ends_at(state)):  # else its record stays
            keep_last = self.config.engine.save_load.keep_last
            output.require_space(folder.path, self.train_step.checkpoint_bytes, keep_last)
            folder.record_config(self.config, schedule.start_is_saved)
        self.reporter = Reporter(self.config, folder, schedule, state)
        stack.callback(self.reporter.close)

    def _run_or_save(self) -> None:
        try:
            self._run_to_the_end()
        except BetweenStepsError:
            if self.state.step > self.schedule.start.step:
                with self.preemption.critical_section():
                    self._save(False)
                log.info(f"step {self.state.step} is saved, and the same command goes on from it")
            raise

    def _run_to_the_end(self) -> None:
        state, schedule = self.state, self.schedule
        if state.owes_validation:
            self._save_if(self._validate())
        if not self._is_stopped():
            self._show_samples()  # first of all, so that a prompt that is too long loses nothing
            self._train()
        elif schedule.resumed and not (self._stop_reason or schedule.stops_early_at(state)):
            log.info(
                f"step {state.step} is already done, so no step is taken; allow more steps or "
                "epochs to go on, or start a new run in another Engine.save_load.output_dir"
            )
        if schedule.stops_early_at(state) and state.step != schedule.last_step:
            self._stop_reason, count = "early_stopping", state.validations_since_best
            log.info(
                f"stopping early: {counted(count, 'validation')} brought no new best; raise "
                "Engine.early_stopping.patience to go on. Other commands take the best checkpoint"
            )
        with self.preemption.critical_section():
            self._save(False)
        if schedule.ends_at(state) and 0 < state.step == state.skipped_in_a_row:
            self._refuse_skips(state.step)
        if schedule.ends_at(state) and "test" in schedule.data:
            self._test()

    def _train(self) -> None:
        state, schedule, train_step = self.state, self.schedule, self.train_step
        with (
            closing(schedule.training_batches()) as batches,
            profiling(self.config.profiler, self.control.rank) as after_step,
        ):
            for batch, micro_batches in batches:
                step, tokens = state.step + 1, schedule.data["train"].token_count(batch)
                heartbeat.begin(f"step {step}")
                on_pass = partial(self.progress.within_step, state.step)
                on_pass(0)

                # Forward, backward and the gradient reduction. A signal may cut these short.
                gradients = train_step.compute_gradients(micro_batches, tokens, on_pass)
                if self._on_gradients:
                    self._on_gradients(step, train_step, gradients)

                # The update, which all ranks make or none.
                with self.preemption.critical_section():
                    rate = schedule.rate_at(step)
                    result = train_step.apply_gradients(gradients, rate)
                    schedule.advance(state, batch)
                    self.module.progress = schedule.progress_at(state)
                    validates = schedule.is_validation_step(state)
                    state.owes_validation = validates and "eval" in schedule.data
                    self.metrics.add(result, tokens)
                    if reports := schedule.reports_at(state):
                        self._report_training(result, rate)
                    if reports or not on_gpu():  # asking a GPU makes the host wait
                        self._check_skips(int(result.skipped_in_a_row.item()))
                after_step()

                has_news = reports or state.owes_validation or schedule.saves_at(state)
                is_best = state.owes_validation and self._validate()
                self._save_if(is_best or schedule.saves_at(state))
                if validates:
                    self._show_samples()
                if has_news and self._is_stopped():
                    break

    def _is_stopped(self) -> bool:
        with self.metrics.paused():
            is_asked = self.callbacks.want_to_stop(self.state.step)
        has_ended = self.schedule.ends_at(self.state)
        if is_asked and not has_ended:
            self._stop_reason = "callback"
        return is_asked or has_ended

    def _validate(self) -> bool:
        """Returns whether this step is the best so far on these samples."""
        state, samples, scores = self.state, self.schedule.data["eval"], self._evaluate("eval")
        data = scored_data(self.config, samples) | self.module.scoring()
        own = Validation.of(state.step, scores, data, self.module.best_metric)
        # A module's own metric need not be equal on all ranks, but the decision to save must.
        told = self.control.on_first(
            f"the verdict on step {state.step}", lambda: own and own.model_dump()
        )
        now = Validation(**told) if told else None
        with self.preemption.critical_section():
            self._report("eval", scores)
            state.owes_validation = False
            if state.step == 0:
                state.initial = now
            # Step 0 gets no checkpoint unless the run ends there, and so cannot be the best.
            return (state.step > 0 or self.schedule.ends_at(state)) and state.count(now)

    def _test(self) -> None:
        """After the last save, so the weights may be replaced."""
        state, tested_step = self.state, self._latest.get("test", {}).get("step")
        if self.control.on_first("the test pass", lambda: tested_step == state.step):
            return
        if self.schedule.stops_early_at(state) and state.best:
            log.info(f"the test pass takes the best weights, of step {state.best.step}")
            folder = self.schedule.checkpoints.path(state.best.step)
            self.train_step.load_weights(Checkpoint(folder, self.control, with_optimizer=False))
        self._report("test", self._evaluate("test"))

    def _check_skips(self, in_a_row: int) -> None:
        if in_a_row >= self.config.engine.max_skipped_steps:
            self._refuse_skips(in_a_row)
        if in_a_row and self.control.rank == 0 and not self.train_step.scaler.is_dynamic:
            step = self.state.step
            log.warning(f"step {step} was skipped, since its loss or a gradient is not finite")

    def _refuse_skips(self, in_a_row: int) -> None:
        if self.config.engine.max_skipped_steps < 0:
            return
        good = self.saver.last_before(first := self.state.step - in_a_row + 1)
        raise InputError(
            f"the loss or a gradient has not been finite since step {first}, for {in_a_row} in a "
            "row (Engine.max_skipped_steps); lower the learning rate, or check the data"
            + (f". The last checkpoint before that is {good}" if good else "")
        )

    def _report_training(self, result: StepResult, rate: float) -> None:
        record = self.metrics.take_record(self.state.step) | {
            "lr": rate,
            "grad_norm": result.grad_norm.item(),
            "loss_scale": self.train_step.scaler.scale.item(),
            "epoch": self.schedule.timeline.epochs_at(self.state.samples),
        }
        self.progress.show(record["loss"], metrics_of(record))
        self._report("train", record)

    def _report(self, split: Split, record: Record) -> None:
        if self.reporter:
            self.reporter.report({"split": split, "step": self.state.step, **record})
            self.callbacks.add(Event(split, self.state.step, dict(record)))

    def _evaluate(self, split: Split) -> Record:
        with self.metrics.paused():
            samples, on_progress = self.schedule.data[split], partial(self.progress.within, split)
            phase = f"the {split} pass of step {self.state.step}"
            return evaluate(
                self.train_step, split, samples, on_progress, phase, self._folder.require_own
            )

    def _show_samples(self) -> None:
        if not self.config.engine.sample_prompts:
            return
        step = self.state.step
        heartbeat.begin(phase := f"the samples of step {step}")
        self.control.barrier(phase)
        with self.metrics.paused():
            samples = self.module.sample()
        for prompt, text in samples:
            log.info(f"[sample] step {step}, {prompt!r}: {text}")

    def _save_if(self, is_due: bool) -> None:
        if is_due and not self.schedule.ends_at(self.state):  # the last step is saved anyway
            with self.preemption.critical_section(), self.metrics.paused():
                self._save(True)

    def _save(self, training_goes_on: bool) -> None:
        self.state.unreported = tuple(self.metrics.sums.tolist())
        self.saver.save(self.state, training_goes_on)

    @property
    def _latest(self) -> dict[str, Record]:
        return self.reporter.latest if self.reporter else {}

    def _outcome(self, stop_signal: int, checkpoint: Path | None) -> Outcome:
        state, latest = self.state, self._latest
        if stop_signal:
            self._stop_reason = "max_time" if stop_signal == TIME_IS_UP else "signal"
        validations = {x.step: x.scores for x in (state.initial, state.best) if x and x.scores}
        validations |= {latest["eval"]["step"]: latest["eval"]} if "eval" in latest else {}
        return Outcome(
            state.step,
            {split: r["loss"] for split, r in latest.items() if r["loss"] is not None},
            checkpoint,
            self.schedule.checkpoints.path(state.best.step) if state.best else None,
            0 if stop_signal == TIME_IS_UP else stop_signal,
            {split: metrics_of(record) for split, record in latest.items()},
            self._stop_reason,
            {step: scores_of(x, state.best_metric) for step, x in validations.items()},
        )
