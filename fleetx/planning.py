"""Gives `plan` its workload. It loads Paddle only if it has to ask the module."""

from dataclasses import replace
from typing import TYPE_CHECKING

from fleetx.common.console import hush_libraries, log
from fleetx.common.errors import InputError
from fleetx.common.machine import hush_paddle_import
from fleetx.config import Config
from fleetx.config.batches import batch_sizes
from fleetx.config.parallel import MODEL_AXES
from fleetx.config.resolve import require_training
from fleetx.config.schema import DistributedConfig
from fleetx.config.transformer import describes_transformer, transformer_spec
from fleetx.data.batching import Timeline
from fleetx.data.samples import Samples
from fleetx.data.tokenizers.library import BYTES
from fleetx.data.tokenizers.loading import GPT2
from fleetx.planner.devices import Device
from fleetx.planner.workload import Workload
from fleetx.spec.model import ModelSpec

if TYPE_CHECKING:
    from fleetx.engine.module import Module

_VOCABULARIES = {GPT2: 50257, "gpt2": 50257, BYTES: 257}


def describe_workload(config: Config, device: Device) -> tuple[Workload, int | None]:
    """The workload, and its number of steps if that is known."""
    require_training(config)
    alone, engine = config.replace(distributed=DistributedConfig(dp_degree=1)), config.engine
    spec, axes = _spec_in_the_file(config), MODEL_AXES
    if spec is None:
        module = _module_class(alone)
        alone = module.with_model_sizes(alone)
        spec, axes = module.model_spec(alone), module.model_axes()
    if spec is None:
        raise InputError(
            f"Model.module is {config.model.module}, whose sizes plan does not know; give the "
            "module a model_spec"
        )
    work = Workload.of(config, spec, device, None)
    limits: list[int | None] = [engine.max_steps] if engine.max_steps not in (None, -1) else []
    if engine.run_mode == "epoch":
        try:
            samples, drop_last = _read_samples(alone), config.data.train.sampler.drop_last
        except InputError as error:
            log.warning(f"{error}. Assuming that each sample has {work.length} tokens")
        else:
            work, batch = Workload.of(config, spec, device, samples), batch_sizes(config, "train")
            timeline = Timeline(len(samples), batch.whole, engine.num_train_epochs, drop_last)
            limits.append(timeline.steps_left(0))
    return replace(work, axes=axes), min(filter(None, limits), default=None)


def _spec_in_the_file(config: Config) -> ModelSpec | None:
    """If the keys say it all."""
    model = config.model
    usual = _VOCABULARIES.get(model.tokenizer or GPT2) if model.name == "GPT" else None
    if not (describes_transformer(config) and (size := model.vocab_size or usual)):
        return None
    return transformer_spec(config.updated({"Model.vocab_size": size}))


def _module_class(config: Config) -> "type[Module]":
    hush_paddle_import()
    from fleetx.objectives import module_class

    hush_libraries()
    return module_class(config)


def _read_samples(config: Config) -> Samples:
    module = _module_class(config)
    from fleetx.distributed.mesh import Layout

    if not (samples := module(config.model_copy(deep=True), Layout()).build_data("train")):
        raise InputError(f"{config.model.module} has no training samples")
    return samples
