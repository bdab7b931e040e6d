"""The training schedule: where a run starts and ends, and when it reports, validates and saves."""

import json
from collections.abc import Iterator
from fractions import Fraction
from itertools import islice
from typing import Any

from fleetx.checkpoint.manager import CheckpointManager
from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.config.data_section import PARTS, Split
from fleetx.config.parallel import batch_sizes
from fleetx.data.batching import Timeline
from fleetx.data.samples import Samples, data_identities, in_epochs
from fleetx.distributed.control.agreement import agree
from fleetx.engine.local_model import Batches, read_batches
from fleetx.engine.module import Module, Progress
from fleetx.engine.output import refuse_foreign
from fleetx.engine.resume import DATA, RunState, Validation, find_resume_point
from fleetx.optim.optimizer import state_names
from fleetx.optim.schedules import last_stable_step, learning_rate


def read_data(module: Module) -> dict[Split, Samples]:
    """The splits that the run uses."""
    engine = module.config.engine
    limits: dict[Split, int] = {
        "train": -1,
        "eval": engine.eval_iters if engine.eval_freq and engine.eval_freq > 0 else 0,
        "test": engine.test_iters,
    }
    built = {split: module.build_data(split) for split, limit in limits.items() if limit}
    data = {split: samples for split, samples in built.items() if samples}
    agree(module.layout.control, "the data", data_identities(data))
    if "train" not in data:
        raise InputError(f"{module.config.model.module} has no training samples")
    if engine.early_stopping.patience and "eval" not in data:
        raise InputError(
            "Engine.early_stopping needs validations; set Data.Train.dataset.split or Data.Eval, "
            "and leave Engine.eval_freq and eval_iters on"
        )
    return data


class TrainingSchedule:
    """Making one finds the checkpoint to resume and checks it. It writes nothing."""

    def __init__(self, module: Module, data: dict[Split, Samples]) -> None:
        self._module, self._config, self.data = module, module.config, data
        engine, control = module.config.engine, module.layout.control
        self._refuse_an_ignored_split()

        identity = json.loads(json.dumps(self._identity()))  # as it will be stored
        agree(control, "the model", identity | {"Model.pretrained": None})
        self.checkpoints = CheckpointManager.of_output(module.config.output_folder)
        self.resumed = find_resume_point(engine.save_load, self.checkpoints, identity, control)
        stored = RunState.of(self.resumed) if self.resumed else RunState(identity=identity)
        self.start = stored.on_data(identity, len(data["train"]))
        self.timeline = self._make_timeline()
        data["train"].follow(self.start.earlier_data)
        self._keep_the_validation(stored.best or stored.initial)
        if self.start.earlier_data != stored.earlier_data:
            done = in_epochs(self.timeline.epochs_at(0))
            log.info(f"the new data follows step {stored.step}, and {done} on the earlier data")
        saved_steps = control.on_first("the list of checkpoints", self._saved_steps)
        self.start_is_saved = self.start.step in saved_steps  # in this run's own folder
        if self.start.best and self.start.best.step not in saved_steps:
            self.start.best = None  # it lies in another run's folder
            self.start.validations_since_best = 0
        left, limit = self.timeline.steps_left(self.start.samples), engine.max_steps
        self.start.iteration = min(self.start.iteration, module.iterations - 1)
        begun = self.start.step - self.start.iteration
        ends = [] if left is None else [max(self.start.step, begun + left * module.iterations)]
        self.last_step = min(ends + ([] if limit is None or limit < 0 else [limit]), default=None)
        self.start.first_planned_steps = self.start.first_planned_steps or self.last_step
        self._plan_the_decay()

    def rate_at(self, step: int) -> float:
        lr, first_plan = self._config.optimizer.lr, self.start.first_planned_steps
        return learning_rate(lr, step, self.last_step, first_plan)

    def training_batches(self) -> Batches:
        def ranges() -> Iterator[range]:
            batch = self.timeline.batch_at(self.start.samples)
            done = self.start.iteration
            while True:
                yield from [batch] * (self._module.iterations - done)
                batch, done = self.timeline.batch_at(batch.stop), 0

        steps = None if self.last_step is None else max(0, self.last_step - self.start.step)
        return read_batches(self._module, "train", self.data["train"], islice(ranges(), steps))

    def advance(self, state: RunState, batch: range) -> None:
        """By a step on this batch."""
        state.step += 1
        state.iteration = (state.iteration + 1) % self._module.iterations
        state.samples = batch.start if state.iteration else self.timeline.after(batch)

    def progress_at(self, state: RunState) -> Progress:
        epoch, batch = self.timeline.epochs_at(state.samples), self.timeline.batch_at(state.samples)
        return Progress(state.step, self.last_step, epoch, batch, state.iteration)

    def samples_in_all(self) -> int | None:
        """That the run takes from its first step to its last."""
        if self.last_step is None:
            return None
        timeline, steps = self.timeline, max(0, self.last_step - self.start.step)
        batches = -(-(steps + self.start.iteration) // self._module.iterations)
        count = self.start.samples + batches * timeline.batch_size
        return count if timeline.end is None else min(count, timeline.end)

    def ends_at(self, state: RunState) -> bool:
        is_last = self.last_step is not None and state.step >= self.last_step
        return is_last or self.stops_early_at(state)

    def stops_early_at(self, state: RunState) -> bool:
        patience = self._config.engine.early_stopping.patience
        return patience is not None and state.validations_since_best >= patience

    def reports_at(self, state: RunState) -> bool:
        return state.step == self.last_step or _due(state.step, self._config.engine.logging_freq)

    def is_validation_step(self, state: RunState) -> bool:
        """Whether or not there is data to validate on."""
        engine = self._config.engine
        count = self._ended_epoch(state) if engine.run_mode == "epoch" else state.step
        return state.step == self.last_step or _due(count, engine.eval_freq)

    def saves_at(self, state: RunState) -> bool:
        rule, epoch = self._config.engine.save_load, self._ended_epoch(state)
        is_due = _due(state.step, rule.save_steps) or _due(epoch, rule.save_epoch)
        return is_due or state.step == state.last_stable_step

    def _keep_the_validation(self, earlier: Validation | None) -> None:
        """A run that has scored these sources as one goes on so, or its best step would be lost."""
        samples = self.data.get("eval")
        if earlier and "sources" not in earlier.data and samples and len(samples.source_parts) > 1:
            now = samples.identity()
            if all(earlier.data.get(key) == now.get(key) for key in ("content", "weights")):
                samples.source_parts = ()

    def _plan_the_decay(self) -> None:
        """The checkpoint before a WSD run's decay is kept, since a longer run starts from it."""
        start, earlier = self.start, self.start.last_stable_step
        stable = last_stable_step(self._config.optimizer.lr, self.last_step)
        goes_on = self.last_step is None or start.step < self.last_step
        if earlier and earlier < start.step and stable != earlier and goes_on:
            start.earlier_stable_steps = [*start.earlier_stable_steps, earlier]
            log.warning(
                f"the learning rate began to decay after step {earlier}, and now changes course. "
                "To extend the run without that, name that step's checkpoint in "
                "Engine.save_load.ckpt_dir, with a new output_dir"
            )
        elif stable is not None and stable < start.step and stable != earlier and goes_on:
            log.warning(
                f"the decay should have begun after step {stable}, so the rate drops at once"
            )
        start.last_stable_step = stable

    def _saved_steps(self) -> list[int]:
        """Up to the start. Later ones are damaged."""
        refuse_foreign(self.checkpoints.obstacles(self.start.step))
        return [step for step in self.checkpoints.paths() if step <= self.start.step]

    def _ended_epoch(self, state: RunState) -> int | None:
        epochs, into_epoch = divmod(state.samples, self.timeline.epoch_size)
        has_ended = not into_epoch and not state.iteration
        return epochs if self._config.engine.run_mode == "epoch" and has_ended else None

    def _make_timeline(self) -> Timeline:
        config = self._config
        count, size = len(self.data["train"]), batch_sizes(config, "train").whole
        earlier = Fraction(sum(Fraction(x.taken, x.epoch_size) for x in self.start.earlier_data))
        if config.engine.run_mode == "step":
            return Timeline(count, size, earlier_epochs=earlier)
        drop_last = config.data.train.sampler.drop_last
        if drop_last and count < size:
            raise InputError(
                f"Data.Train.sampler.drop_last leaves no batch of {size} among {count} samples"
            )
        return Timeline(count, size, config.engine.num_train_epochs, drop_last, earlier)

    def _refuse_an_ignored_split(self) -> None:
        data, count = self._config.data, len(self.data["train"])
        weights = data.train.dataset.split_weights
        if not weights or self._module.follows_split:
            return
        for split, samples in self.data.items():
            is_part = split != "train" and getattr(data, split) is None
            if is_part and len(samples) == count and weights[PARTS[split]] != weights[0]:
                raise InputError(
                    f"the {split} data has as many samples as the training data, in spite of "
                    "dataset.split; build_data must take config.data.part(split, count) of its "
                    "rows. If the equal counts are chance, set follows_split = True in the module"
                )

    def _identity(self) -> dict[str, Any]:
        data = self.data["train"].identity()
        return {
            "Model.module": self._config.model.module,
            "Model.pretrained": self._config.model.pretrained,
            **self._module.identity(),
            **{DATA + key: value for key, value in data.items()},
            "Global.seed": self._config.global_.seed,
            "optimizer state": state_names(self._config.optimizer),
        }


def _due(count: int | None, every: int | None) -> bool:
    return count is not None and every is not None and every > 0 and count % every == 0
