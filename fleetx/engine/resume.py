"""Where a run stands, and which checkpoint it continues from."""

import math
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ValidationError

from fleetx.checkpoint.manager import CheckpointManager, find_checkpoint
from fleetx.checkpoint.manifest import FILE_NAME
from fleetx.checkpoint.reader import Checkpoint
from fleetx.common.errors import BetweenStepsError, InputError
from fleetx.common.files import validated
from fleetx.config.fields import Natural, flattened
from fleetx.config.paddlefleetx import translated_identity
from fleetx.config.schema import Config, SaveLoadConfig
from fleetx.data.samples import EarlierData
from fleetx.distributed.control.plane import ControlPlane

DATA = "training data, "  # starts those keys of a run's identity that `Samples.identity` gives


class Validation(BaseModel):
    step: int
    loss: float | None
    data: dict[str, Any]  # what it was measured on
    metric: float | None = None  # the module's `best_metric`
    scores: dict[str, float] = {}  # all that are finite; earlier releases stored none

    @classmethod
    def of(
        cls, step: int, scores: dict[str, Any], data: dict[str, Any], metric: str | None
    ) -> "Validation | None":
        """None if it has nothing to compare."""
        finite = {name: x for name, x in scores.items() if x is not None and math.isfinite(x)}
        if "loss" not in finite and (scores["loss"] is not None or metric not in finite):
            return None
        found = cls(step=step, loss=finite.get("loss"), data=data, scores=finite)
        if metric:
            if metric not in scores:
                raise BetweenStepsError(
                    f"the module's best_metric, {metric}, is not among its metrics: "
                    + ", ".join(scores)
                )
            found.data["metric"], found.metric = metric, finite.get(metric)
        return found

    def is_like(self, earlier: "Validation") -> bool:
        now = dict.fromkeys(earlier.data) | self.data
        now.pop("sources", None)  # it repeats the rest, with names that change no score
        return not _differences(earlier.data, now)

    @property
    def merit(self) -> tuple[float, float]:
        return -math.inf if self.metric is None else self.metric, -(self.loss or 0)


class RunState(BaseModel):
    """The `state` of a checkpoint's manifest. With the tensors, it is all that a resume needs."""

    step: Natural = 0
    samples: Natural = 0  # of the present data, consumed by the whole job
    iteration: Natural = 0  # the steps that the next batch has had, if it gets several
    epoch_size: Natural | None = None
    earlier_data: list[EarlierData] = []
    new_data_steps: list[Natural] = []  # after which the data changed
    updates: Natural = 0  # steps that were not skipped
    skipped_in_a_row: Natural = 0  # the latest steps
    owes_validation: bool = False  # the run was stopped before this step's had ended
    loss_scaler: dict[str, float] | None = None
    initial: Validation | None = None  # of the weights before the first step
    best: Validation | None = None  # of the steps that have a checkpoint
    validations_since_best: Natural = 0
    first_planned_steps: Natural | None = None  # of which WSD's warm-up is a share
    last_stable_step: Natural | None = None  # before WSD's decay
    earlier_stable_steps: list[Natural] = []  # before decays that an extension broke off
    unreported: tuple[float, float, float] = (0, 0, 0)  # StepResult.sums since the last report
    identity: Annotated[dict[str, Any], AfterValidator(translated_identity)] = {}

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "RunState":
        return validated(cls, checkpoint.manifest.state, checkpoint.folder / FILE_NAME)

    @property
    def best_metric(self) -> str | None:
        latest = self.best or self.initial
        return latest.data.get("metric") if latest else None

    def count(self, now: Validation | None) -> bool:
        """Takes a step's validation, and returns whether it is the best so far on its samples."""
        best = self.best
        if now and self.initial and not now.is_like(self.initial):
            self.initial = None
        if now and (best is None or not now.is_like(best) or now.merit > best.merit):
            self.best, self.validations_since_best = now, 0
            return True
        self.validations_since_best += 1
        return False

    def shortfall(self) -> str | None:
        """A warning, if no step has done better than the weights that the run started from."""
        initial, best = self.initial, self.best
        if not (initial and best and self.step):
            return None
        name, before, after = "loss", initial.loss or 0, best.loss or 0
        has_gained = after < before
        if initial.metric is not None and best.metric is not None:
            name, before, after = best.data["metric"], initial.metric, best.metric
            has_gained = after > before
        if has_gained:
            return None
        return (
            f"training has not beaten the model that it started from: the validation {name} was "
            f"{before:.4f} before, and {after:.4f} at best, in step {best.step}; try another "
            "learning rate, or more data"
        )

    def on_data(self, identity: dict[str, Any], epoch_size: int) -> "RunState":
        """With the data that `identity` has. If that is new, at its first sample."""
        was, now = _data_of(self.identity), _data_of(identity)
        changes = {"identity": without_data(self.identity) | now, "epoch_size": epoch_size}
        if _differences(was, now):
            was = {key.removeprefix(DATA): value for key, value in was.items()}
            its_size = self.epoch_size or was.get("samples") or epoch_size
            earlier = [*self.earlier_data, EarlierData(was, self.samples, its_size)]
            changes |= {"earlier_data": earlier, "samples": 0, "validations_since_best": 0}
            changes["iteration"] = 0
            changes["new_data_steps"] = [*self.new_data_steps, self.step]
        return self.model_copy(update=changes)


def find_resume_point(
    config: SaveLoadConfig,
    checkpoints: CheckpointManager,
    identity: dict[str, Any],
    control: ControlPlane,
) -> Checkpoint | None:
    """The output folder's newest whole checkpoint, or else the one that `ckpt_dir` names."""
    checkpoint = checkpoints.newest(control)
    if config.ckpt_dir:
        named = Path(config.ckpt_dir).expanduser()
        if checkpoint is None:
            checkpoint = find_checkpoint(named, control)
            if checkpoint is None:
                raise InputError(f"Engine.save_load.ckpt_dir: {named} holds no checkpoint")
        elif not control.on_first("the check of ckpt_dir", partial(_continues, checkpoint, config)):
            raise InputError(
                f"Engine.save_load.ckpt_dir is {named}, but {config.output_dir} already holds "
                f"{checkpoint.folder.name}; choose another output_dir, or leave ckpt_dir unset"
            )
    if checkpoint:
        _require_same_run(checkpoint, identity, config.new_data)
    return checkpoint


def _continues(own: Checkpoint, config: SaveLoadConfig) -> bool:
    named = Path(config.ckpt_dir or "").expanduser()
    started_from = own.manifest.setting("Engine.save_load.ckpt_dir")
    folder = own.folder.resolve()
    return started_from == config.ckpt_dir or named.resolve() in (folder, *list(folder.parents)[:2])


def changes_since(checkpoint: Checkpoint, identity: dict[str, Any]) -> list[str]:
    """A line for each value that differs from the stored one."""
    return _differences(RunState.of(checkpoint).identity, identity)


def changed_settings(checkpoint: Checkpoint, config: Config) -> list[str]:
    """A line for each key of training that has another value than in the stored run."""
    stored = checkpoint.manifest.config
    with suppress(ValidationError):  # so that a key which a later release added has its default
        stored = Config.model_validate(stored, extra="ignore").as_dict()
    was, now = flattened(stored), flattened(config.as_dict())
    keys = (key for key in was | now if not key.startswith(("Offline_Eval.", "Inference.")))
    return _differences(was, {key: now.get(key) for key in keys})


def _differences(stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
    return [
        f"  {key}: was {_shown(stored.get(key))}, is now {_shown(value)}"
        for key, value in current.items()
        if stored.get(key) != value
        if key in stored or not key.endswith("checksum")  # earlier releases stored none
    ]


def without_data(identity: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in identity.items() if not key.startswith(DATA)}


def _data_of(identity: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in identity.items() if key.startswith(DATA)}


def _require_same_run(checkpoint: Checkpoint, identity: dict[str, Any], new_data: bool) -> None:
    changes = changes_since(checkpoint, without_data(identity) if new_data else identity)
    anew = "start a new run with -o Engine.save_load.output_dir=FOLDER"
    if changes_since(checkpoint, without_data(identity)):
        advice = f"Restore those settings, or {anew} (Model.pretrained can take its weights)"
    else:
        advice = (
            "Its data has changed, or this version of fleetx reads it differently. Restore the "
            f"data, go on with the new data with -o Engine.save_load.new_data=true, or {anew}"
        )
    if changes:
        raise InputError(
            "\n".join([f"{checkpoint.folder} belongs to a different run:", *changes, advice])
        )


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_shown, value)) or "none"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_shown(x)}" for key, x in value.items()) + "}"
    return "not set" if value is None else str(value)
