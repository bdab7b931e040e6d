"""Holds a GPT's needs against this job's memory, before the model is built."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import paddle

from fleetx.checkpoint.manager import CheckpointManager
from fleetx.checkpoint.manifest import DamagedError, read_manifest
from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.common.machine import local_size
from fleetx.common.memory import in_units, rank_memory, resident_bytes
from fleetx.config import Config
from fleetx.config.batches import set_micro_batch
from fleetx.config.layouts import micro_sizes
from fleetx.config.parallel import Degrees, sharding_stage
from fleetx.distributed.control.plane import ControlPlane
from fleetx.distributed.device import on_gpu
from fleetx.engine.output import output_folder
from fleetx.models.gpt.sizes import parameter_count
from fleetx.planner import devices
from fleetx.planner.layouts import Choice, Layouts
from fleetx.planner.report import peak_in_words
from fleetx.planner.search import Estimate, estimates
from fleetx.planner.work import Work

_ERROR = 0.15  # by which an estimate may be off


def own_device(control: ControlPlane) -> devices.Device:
    """With the memory of the rank that has least, so that all decide alike."""
    if on_gpu():
        card = paddle.device.cuda.get_device_properties()
        device = devices.card(card.name, card.total_memory, local_size())
    else:
        device = replace(devices.cpu(local_size()), memory=rank_memory() + resident_bytes())
    return replace(
        device, memory=control.decide("the check of the memory", lambda: device.memory, min)
    )


def fit_training(work: Work, longest: int, control: ControlPlane) -> Estimate:
    """Settles `micro_batch_size: auto`, for samples of up to `longest` tokens."""
    config, available = work.config, work.device.memory
    if config.global_.chooses_micro_batch:
        choose = partial(_largest_micro_batch, replace(work, length=longest))
        set_micro_batch(config, control.on_first("the choice of the micro-batch", choose))
    (estimate,) = estimates(work, Layouts.of([Choice.of(config)]))
    shortage = (
        f"training takes about {peak_in_words(estimate)}, and a device has room for "
        f"{in_units(available)}; `fleetx plan` lists the layouts and micro-batches that fit"
    )
    if _least_peak(estimate, work.device) > available:
        raise InputError(shortage)
    if estimate.peak > available:
        log.warning(shortage)
    return estimate


def require_room_for_weights(config: Config, control: ControlPlane) -> None:
    """They are built in float32."""
    degrees, available = Degrees.of(config), own_device(control).memory
    shards = degrees.sharding if sharding_stage(config) == 3 else 1
    needed = 4 * parameter_count(config.model) / (degrees.mp * degrees.pp * shards)
    if needed > available:
        raise InputError(
            f"the weights take {in_units(needed)} per device, and a device has room for "
            f"{in_units(available)}; Distributed.mp_degree divides them among ranks"
        )


def _least_peak(estimate: Estimate, device: devices.Device) -> float:
    """No GPU has checked the estimates, so only a clear excess refuses a run there."""
    state = sum(estimate.memory[part] for part in ("weights", "gradients", "optimizer"))
    return max(state, estimate.peak * (0.5 if device.is_gpu else 1 - _ERROR))


def _largest_micro_batch(work: Work) -> int:
    """A resumed run keeps its size while that fits, since another would change its last digits."""
    choice = Choice.of(work.config)
    sizes = micro_sizes(work.config, choice.degrees)
    options = estimates(work, Layouts.of(replace(choice, micro=size) for size in sizes))
    room = work.device.memory * (1 - _ERROR)
    fitting = [option.choice.micro for option in options if option.peak <= room] or sizes[:1]
    stored = _stored_micro_batch(work.config)
    return stored if stored in fitting else max(fitting)


def _stored_micro_batch(config: Config) -> int | None:
    for path in reversed(CheckpointManager.of_output(output_folder(config)).paths().values()):
        with suppress(DamagedError):
            return read_manifest(path).setting("Global.micro_batch_size")
    return None
