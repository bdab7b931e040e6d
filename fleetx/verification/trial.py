"""Shrinks a run and its layout to a laptop's size, and compares it with one process.

The small copy keeps the modes and options of the large one, and is also resumed in another layout.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fleetx.checkpoint.manager import CheckpointManager
from fleetx.checkpoint.manifest import read_manifest
from fleetx.common.console import log, table
from fleetx.common.errors import BAD_INPUT, InputError, counted
from fleetx.common.machine import in_units, rank_memory
from fleetx.config import Config
from fleetx.config.fields import flattened
from fleetx.config.objectives import TEACHER
from fleetx.config.optimizer_section import ScheduleConfig
from fleetx.config.parallel import KEYS, Degrees, batch_sizes, layout_in_words, with_batch
from fleetx.config.schema import (
    DistributedConfig,
    EarlyStoppingConfig,
    EngineConfig,
    ShardingConfig,
)
from fleetx.objectives import module_class
from fleetx.ops.runtime import native
from fleetx.planner.memory import CPU_RUNTIME
from fleetx.verification.comparison import (
    TOLERANCES,
    Difference,
    gradient_differences,
    gradients_of,
    report_differences,
)
from fleetx.verification.ranks import JobFailedError, run_ranks

ALONE = DistributedConfig(dp_degree=1)
_FLOAT32 = {"Engine.mix_precision.enable": False}
_ROUTINE = ("Engine.eval_", "Engine.test_", "Engine.save_load.", "Engine.logging_", "Global.device")
_NOT_CHECKED = """\
A CPU cannot check:
  NCCL and the network: these ranks used Gloo, on one machine
  float16 with its loss scaling, and Paddle's autocast
  the GPU's kernels, flash attention among them, and its dropout masks
  whether the full size fits: see `fleetx plan`"""
_NOT_CHECKED_ON_GPUS = """\
Not checked:
  the network between hosts
  dropout outside attention, whose masks differ from the CPU's
  whether the full size fits: see `fleetx plan`"""
STEPS, SAVED_STEP = 4, 2
_LEAST_RATE = 1e-3  # so that a wrong update shows in the next gradient
LEAST_EPSILON = 1e-4  # with less, Adam makes whole steps of the rounding errors in tiny gradients


@dataclass(frozen=True)
class Comparison:
    title: str
    gradients: list[Difference]
    reports: list[Difference]  # losses, and the norms by which gradients are clipped
    tolerance: float
    against: str

    @property
    def mismatches(self) -> list[Difference]:
        """The earliest first, and within a step the tensors."""
        wrong = [x for x in self.gradients + self.reports if x.size > self.tolerance]
        return sorted(wrong, key=lambda difference: difference.step)


class Trial:
    def __init__(self, config: Config, folder: Path, seconds: float) -> None:
        """Writes into `folder`. `seconds` is the time that one job may take."""
        self.folder, self.seconds = folder, seconds
        module = module_class(config)
        self.small = small = module.small_copy(shrunk(config), folder)
        self._headline = "loss" if module.reports_loss else "reward"
        self.spec = module.model_spec(small)
        if (needed := Degrees.of(small).ranks * CPU_RUNTIME) > rank_memory():
            raise InputError(
                f"these modes take {Degrees.of(small).ranks} ranks and {in_units(needed)}, and "
                f"this machine has {in_units(rank_memory())} free; verify some modes at a time"
            )
        self._in_float32 = small.updated(_FLOAT32)
        if small.model.moe and small.engine.mix_precision.enable:  # that copy does not route
            (routed := folder / "routed").mkdir()
            self._in_float32 = module.small_copy(shrunk(config).updated(_FLOAT32), routed)
        self.keeps_micro_batch = False  # whether one process had to divide its batches alike

    def comparisons(self) -> Iterator[Comparison]:
        """Raises JobFailedError if a job does not end well."""
        reference = self._run_references(self._in_float32)
        own = self.named(self._in_float32, "layout")
        yield self.compare(f"{layout_in_words(own)} as configured", own, reference, "one process")

        saved = CheckpointManager.of_output(own.output_folder).path(SAVED_STEP)
        resumed = self.named(own, "resumed").updated({"Engine.save_load.ckpt_dir": str(saved)})
        other, sizes = DistributedConfig(dp_degree=2), batch_sizes(own, "train")
        if Degrees.of(own) == Degrees(dp=2):
            other = DistributedConfig(dp_degree=1, sharding=ShardingConfig(sharding_degree=2))
        resumed = in_layout(resumed, other, 1 if sizes.whole % (2 * sizes.micro) else sizes.micro)
        title = f"resumed on {layout_in_words(resumed)}"
        yield self.compare(title, resumed, reference, "one process")

        wish = self.small.engine.mix_precision
        if wish.enable and wish.dtype == "bfloat16" and native.available():
            if (plain := self.small.updated(_FLOAT32)) != self._in_float32:
                reference = self._run_references(plain, "unrouted_")
            mixed = self.named(self.small, "mixed")
            title = f"{layout_in_words(mixed)} in bfloat16"
            yield self.compare(title, mixed, reference, "one process in float32", "bfloat16")

    def _run_references(self, config: Config, prefix: str = "") -> Path:
        plain = config.updated({"Model.use_recompute": False, "Engine.share_prefixes": False})
        sizes = batch_sizes(config, "train")
        whole = self.named(in_layout(plain, ALONE, sizes.whole), f"{prefix}whole")
        divided = self.named(in_layout(plain, ALONE, sizes.micro), f"{prefix}divided")
        log.info("training on one process")
        try:
            self.run(whole)
        except JobFailedError as error:  # on one process, a refusal says nothing about the layout
            raise InputError(str(error)) if error.exit_code == BAD_INPUT else error from None
        first_step = read_manifest(gradients_of(whole.output_folder).path(1))
        self.keeps_micro_batch = first_step.state["depends_on_micro_batch"]
        if self.keeps_micro_batch:
            self.run(divided)
        return (divided if self.keeps_micro_batch else whole).output_folder

    def compare(
        self, title: str, config: Config, reference: Path, against: str, dtype: str = "float32"
    ) -> Comparison:
        log.info(f"training: {title}")
        self.run(config)
        runs, tolerance = (config.output_folder, reference), TOLERANCES[dtype]
        gradients = gradient_differences(*runs, tolerance)
        if dtype != "float32":  # later ones come from other weights, since Adam magnifies rounding
            gradients = [x for x in gradients if x.step == gradients[0].step]
        reports = report_differences(*runs, self._headline) + report_differences(*runs, "grad_norm")
        return Comparison(title, gradients, reports, tolerance, against)

    def named(self, config: Config, name: str) -> Config:
        return config.updated({"Engine.save_load.output_dir": str(self.folder / name)})

    def run(self, config: Config) -> None:
        file = config.output_folder.with_suffix(".yaml")
        file.write_text(config.as_yaml(), "utf-8")
        command = [sys.executable, "-m", "fleetx.verification.worker", file]
        ranks, on_gpus = Degrees.of(config).ranks, config.global_.device == "gpu"
        run_ranks(ranks, command, config.output_folder, self.seconds, on_gpus)


def what_was_shrunk(config: Config, trial: Trial) -> str:
    old, new = (flattened(x.as_dict()) for x in (config, trial.small))
    changes = {
        key: f"{old.get(key, 'unset')} -> {new.get(key, 'unset')}"
        for key in old | new
        if old.get(key) != new.get(key) and not key.startswith(_ROUTINE)
    }
    if any(path.is_relative_to(trial.folder) for path in trial.small.data.train.dataset.paths):
        changes = {key: text for key, text in changes.items() if not key.startswith("Data.")}
        changes["Data"] = f"a synthetic {config.data.train.dataset.name}"
    if "Model.pretrained" in changes:
        # The weights would have replaced the defaults, and the file's sizes.
        defaults = {key for key in changes if key.startswith("Model.")} - {
            *config.origins.distances
        }
        changes = {key: text for key, text in changes.items() if key not in defaults}
        changes["Model.pretrained"] = f"{config.model.pretrained} -> random weights"
        sizes = (f"Model.{key}" for key in trial.spec.size_keys()) if trial.spec else ()
        changes |= {key: f"the weights' -> {new[key]}" for key in sizes}
    if config.model.teacher:
        changes[TEACHER] = f"{config.model.teacher.pretrained} -> a small copy with random weights"
    return f"Shrunk:\n{table(list(changes.items()), indent=2)}"


def differences(comparison: Comparison) -> str:
    steps = [difference.step for difference in comparison.gradients + comparison.reports]
    count = len({difference.name for difference in comparison.gradients})
    losses = [x for x in comparison.reports if not x.name.endswith("grad_norm")]
    noun = "losses" if losses[0].name.endswith("loss") else "rewards"
    return (
        f"{comparison.title}, steps {min(steps)} to {max(steps)}, against {comparison.against}:\n"
        f"  {noun} differ by at most {_largest(losses)}\n"
        f"  gradients of {count} tensors by at most {_largest(comparison.gradients)}"
    )


def verdict(trial: Trial, comparisons: list[Comparison], on_gpus: bool = False) -> str:
    notes = _NOT_CHECKED_ON_GPUS if on_gpus else _NOT_CHECKED
    if trial.keeps_micro_batch:
        notes += (
            "\nThe module uses Paddle's dropout or a batch norm, so its results depend on the "
            "micro-batch size, and the one process kept that size."
            + (" Paddle's dropout must be off for a GPU to agree with a CPU." if on_gpus else "")
        )
    failed = next((comparison for comparison in comparisons if comparison.mismatches), None)
    if failed is None:
        least, *more = sorted({comparison.tolerance for comparison in comparisons})
        bounds = f"{least:.0e}" + "".join(f", or {x:.0e} in mixed precision" for x in more)
        return f"{notes}\n\nPASSED: all relative differences are within {bounds}"
    first, *rest = failed.mismatches
    what = f"the gradient of {first.name}" if first in failed.gradients else f"the {first.name}"
    others = sum(x.step == first.step and x in failed.gradients for x in rest)
    return (
        f"{notes}\n\nFAILED: {failed.title}: {what} differs in step {first.step}, by "
        f"{first.size:.1e} of its size, where {failed.tolerance:.0e} is allowed"
        + (f"; so do those of {counted(others, 'more tensor')}" if others else "")
    )


def _largest(differences: list[Difference]) -> str:
    worst = max(differences, key=lambda difference: difference.size)
    return f"{worst.size:.1e}" + (f" ({worst.name}, step {worst.step})" if worst.size else "")


def shrunk(config: Config) -> Config:
    """The model and the data are left to `Module.small_copy`."""
    sections = (("Eval", config.data.eval), ("Test", config.data.test))
    config = config.updated(
        {
            "Global.device": "cpu",
            "Engine": _short_run(config.engine),
            "Optimizer.lr": _visible_rate(config.optimizer.lr),
            "Optimizer.epsilon": max(config.optimizer.epsilon, LEAST_EPSILON),
            "Model.no_recompute_layers": [0] if config.model.no_recompute_layers else [],
            "Distributed.pp_layers": config.distributed.pp_layers and "auto",  # the copy's differ
            "Profiler.enable": False,
            **{f"Data.{name}.sampler.batch_size": None for name, section in sections if section},
        }
    )
    return _with_small_layout(config)


def in_layout(config: Config, distributed: DistributedConfig, micro: int) -> Config:
    """With the same global batch."""
    return with_batch(
        config.replace(distributed=distributed), batch_sizes(config, "train").whole, micro
    )


def _with_small_layout(config: Config) -> Config:
    given, passes = Degrees.of(config), config.engine.accumulate_steps or 1
    degrees = {name: min(getattr(given, name), 2) for name in KEYS}
    if given.virtual > 1:
        degrees["pp"] = min(given.pp, 3)  # the fewest stages that fleet interleaves
        # As many passes as stages take another schedule.
        passes = degrees["pp"] * (1 if passes == given.pp else 2)
    else:
        passes = min(passes, 2 * degrees["pp"])
    micro = min(config.global_.micro_batch_size or 1, 2)
    if config.data.train.dataset.is_packed and config.engine.share_prefixes:
        micro = 2  # one small sample has no room for two examples with a prefix
    count = passes * Degrees(**degrees).data_ranks
    if count % 2:  # two data-parallel ranks have to share the batch after the resume
        count, micro = (count, 2) if given.virtual > 1 else (count + 1, micro)
    config = config.updated({KEYS[name]: degree for name, degree in degrees.items()})
    return with_batch(config, count * micro, micro)


def _short_run(engine: EngineConfig) -> EngineConfig:
    return engine.replace(
        max_steps=STEPS,
        num_train_epochs=STEPS if engine.run_mode == "epoch" else engine.num_train_epochs,
        logging_freq=1,
        eval_freq=STEPS if engine.eval_freq and engine.eval_freq > 0 else -1,
        eval_iters=int(bool(engine.eval_iters)),
        test_iters=int(bool(engine.test_iters)),
        save_load=engine.save_load.replace(save_steps=SAVED_STEP, keep_last=-1, ckpt_dir=None),
        max_time=None,
        early_stopping=EarlyStoppingConfig(),
        **{
            x: getattr(engine, x).replace(enable=False) for x in ("tensorboard", "wandb", "swanlab")
        },
    )


def _visible_rate(rate: ScheduleConfig) -> ScheduleConfig:
    return rate.replace(
        decay_steps=None,
        warmup=rate.warmup and min(rate.warmup, 1 / STEPS),
        decay=rate.decay and 2 / STEPS,
        max_lr=rate.max_lr and max(rate.max_lr, _LEAST_RATE),
        learning_rate=rate.learning_rate and max(rate.learning_rate, _LEAST_RATE),
    )
