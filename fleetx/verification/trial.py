"""Runs the small copy in its layout, resumed in another, and on one process."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fleetx.checkpoint.manager import CheckpointManager
from fleetx.checkpoint.manifest import read_manifest
from fleetx.common.console import log
from fleetx.common.errors import BAD_INPUT, InputError
from fleetx.common.memory import in_units, rank_memory
from fleetx.config import Config
from fleetx.config.batches import batch_sizes
from fleetx.config.parallel import Degrees, layout_in_words
from fleetx.config.schema import DistributedConfig, ShardingConfig
from fleetx.engine.output import output_folder
from fleetx.models.gpt.sizes import ARCHITECTURE
from fleetx.modules import module_class
from fleetx.modules.gpt_training import GPTTraining
from fleetx.planner.memory import CPU_RUNTIME
from fleetx.verification.comparison import (
    TOLERANCE,
    Difference,
    gradient_differences,
    report_differences,
)
from fleetx.verification.made_up_data import use_made_up_data
from fleetx.verification.ranks import JobFailedError, run_ranks
from fleetx.verification.recording import gradients_of
from fleetx.verification.shrinking import SAVED_STEP, set_layout, shrink

_ALONE = DistributedConfig(dp_degree=1)


@dataclass(frozen=True)
class Comparison:
    title: str
    gradients: list[Difference]
    reports: list[Difference]  # losses, and the norms by which gradients are clipped

    @property
    def mismatches(self) -> list[Difference]:
        """The earliest first, and within a step the tensors."""
        wrong = [x for x in self.gradients + self.reports if x.size > TOLERANCE]
        return sorted(wrong, key=lambda difference: difference.step)


class Trial:
    def __init__(self, config: Config, folder: Path, seconds: float) -> None:
        """Writes into `folder`. `seconds` is the time that one job may take."""
        self._folder, self._seconds = folder, seconds
        self.is_gpt = issubclass(module_class(config), GPTTraining)
        self.small = small = config.model_copy(deep=True)
        shrink(small, self.is_gpt)
        if self.is_gpt:
            use_made_up_data(small, folder / "data")
            small.model.pretrained = small.model.pretrained and str(folder / "pretrained")
        if (needed := Degrees.of(small).ranks * CPU_RUNTIME) > rank_memory():
            raise InputError(
                f"these modes take {Degrees.of(small).ranks} ranks and {in_units(needed)}, and "
                f"this machine has {in_units(rank_memory())} free; verify some modes at a time"
            )
        self.keeps_micro_batch = False  # whether one process had to divide its batches alike

    def comparisons(self) -> Iterator[Comparison]:
        """Raises JobFailedError if a job does not end well."""
        reference = self._run_references()
        own = self._named(self.small, "layout")
        yield self._compare(f"{layout_in_words(own)} as configured", own, reference)

        resumed = self._named(self.small, "resumed")
        saved = CheckpointManager.of_output(output_folder(own)).path(SAVED_STEP)
        resumed.engine.save_load.ckpt_dir = str(saved)
        other, sizes = DistributedConfig(dp_degree=2), batch_sizes(own, "train")
        if Degrees.of(own) == Degrees(dp=2):
            other = DistributedConfig(dp_degree=1, sharding=ShardingConfig(sharding_degree=2))
        set_layout(resumed, other, 1 if sizes.whole % (2 * sizes.micro) else sizes.micro)
        yield self._compare(f"resumed on {layout_in_words(resumed)}", resumed, reference)

    def _run_references(self) -> Path:
        whole, divided = self._named(self.small, "whole"), self._named(self.small, "divided")
        sizes = batch_sizes(self.small, "train")
        for config, micro in ((whole, sizes.whole), (divided, sizes.micro)):
            set_layout(config, _ALONE, micro)
            config.model.use_recompute = False
        log.info("training on one process")
        try:
            self._run(*self._pretraining(), whole)
        except JobFailedError as error:  # on one process, a refusal says nothing about the layout
            raise InputError(str(error)) if error.exit_code == BAD_INPUT else error from None
        first_step = read_manifest(gradients_of(output_folder(whole)).path(1))
        self.keeps_micro_batch = first_step.state["depends_on_micro_batch"]
        if self.keeps_micro_batch:
            self._run(divided)
        return output_folder(divided if self.keeps_micro_batch else whole)

    def _pretraining(self) -> list[Config]:
        """A run that writes random weights of the small size, if pretrained ones are wanted."""
        if not (self.is_gpt and self.small.model.pretrained):
            return []
        sizes = self.small.model.model_dump(include={*ARCHITECTURE, "tokenizer"}, exclude_none=True)
        text = self._folder / "text.txt"
        text.write_text("words " * 20)
        data: dict[str, Any] = {"Train": {"dataset": {"input_dir": str(text)}}}
        config = Config.model_validate({"Model": sizes, "Engine": {"max_steps": 0}, "Data": data})
        return [self._named(config, "pretrained")]

    def _compare(self, title: str, config: Config, reference: Path) -> Comparison:
        log.info(f"training: {title}")
        self._run(config)
        runs = output_folder(config), reference
        reports = report_differences(*runs, "loss") + report_differences(*runs, "grad_norm")
        return Comparison(title, gradient_differences(*runs), reports)

    def _named(self, config: Config, name: str) -> Config:
        config = config.model_copy(deep=True)
        config.engine.save_load.output_dir = str(self._folder / name)
        return config

    def _run(self, *configs: Config) -> None:
        files = [output_folder(config).with_suffix(".yaml") for config in configs]
        for config, file in zip(configs, files, strict=True):
            file.write_text(config.as_yaml(), "utf-8")
        command = [sys.executable, "-m", "fleetx.verification.worker", *files]
        run_ranks(Degrees.of(configs[-1]).ranks, command, output_folder(configs[-1]), self._seconds)
