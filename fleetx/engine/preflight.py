"""Checks that a model with a spec suits the layout and fits in memory, before it is built."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import paddle

from fleetx.checkpoint.manager import CheckpointManager
from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.common.machine import in_units, local_size, rank_memory
from fleetx.config import Config
from fleetx.config.layouts import check_layout, micro_sizes
from fleetx.config.parallel import with_batch
from fleetx.data.samples import Samples
from fleetx.distributed.control.plane import ControlPlane
from fleetx.distributed.device import device_memory, on_gpu
from fleetx.distributed.precision import why_float32
from fleetx.engine.module import Module
from fleetx.ops import gpu
from fleetx.planner import devices
from fleetx.planner.candidates import Candidates
from fleetx.planner.memory import ERROR
from fleetx.planner.remedies import remedies
from fleetx.planner.report import duration, peak_in_words, remedies_in_words
from fleetx.planner.search import Estimate, estimates
from fleetx.planner.workload import Workload

_DERIVED = (
    *("Global.global_batch_size", "Global.local_batch_size", "Global.micro_batch_size"),
    *("Engine.accumulate_steps", "Distributed.dp_degree"),
)


@dataclass(frozen=True)
class Preflight:
    config: Config  # with `micro_batch_size: auto` resolved
    flops_per_token: float | None = None
    estimate: str | None = None  # for the table of settings


def preflight(module: Module, samples: Samples) -> Preflight:
    """All ranks call this, with the training samples."""
    config, control = module.config, module.layout.control
    if (spec := module.model_spec(config)) is None:
        return Preflight(config)
    check_layout(config, control.size, spec, module.model_axes())
    device = _own_device(control)
    if why_float32(config.engine.mix_precision, control):  # perhaps for another rank's sake
        device = replace(device, narrow_types=frozenset())
    work = Workload.of(config, spec, device, samples)
    work = replace(work, axes=module.model_axes(), teacher_sizes=module.teacher_sizes())
    if config.global_.chooses_micro_batch:
        longest = work.at_its_longest(may_grow=module.prepares_batches)
        size = control.on_first(
            "the choice of the micro-batch", partial(_largest_micro_batch, longest)
        )
        work = replace(work, config=with_batch(config, work.batch, size))
    (estimate,) = estimates(work, Candidates.of([work.configured]))
    lacks_host = estimate.host > device.host_memory
    if lacks_host or _least_peak(estimate, device) > device.memory:
        raise InputError(_shortage(work, estimate, control.size))
    if estimate.peak > device.memory:
        log.warning(_shortage(work, estimate, control.size))
    summary = f"{duration(estimate.seconds)} per step, {peak_in_words(estimate)}"
    return Preflight(work.config, work.flops_per_token, summary)


def _shortage(work: Workload, estimate: Estimate, ranks: int) -> str:
    room = in_units(work.device.memory)
    if estimate.host:
        room += f", and its share of the host for {in_units(work.device.host_memory)}"
    cause = f"training takes about {peak_in_words(estimate)}, and a device has room for {room}"
    if not (found := remedies(work, ranks)):
        return f"{cause}; `fleetx plan` tells on how many devices it would fit"
    advice = f"{cause}. It fits with one of these. Add the arguments to your command."
    return "\n".join([advice, *remedies_in_words(found, _as_written(work.config))])


def _as_written(config: Config) -> dict[str, Any]:
    """Without the sizes that follow from others, since they would change with those."""
    derived = (key for key in _DERIVED if key not in config.origins.distances)
    unset = dict.fromkeys(derived)
    if config.global_.chooses_micro_batch:
        unset["Global.micro_batch_size"] = None
    return config.updated(unset).as_dict()


def _own_device(control: ControlPlane) -> devices.Device:
    memory = device_memory(control)
    if on_gpu():
        name = paddle.device.cuda.get_device_name()
        device = devices.gpu(name, memory, local_size(), gpu.capability())
        host = control.decide("the check of the host's memory", rank_memory, min)
        return replace(device, host_memory=host)
    return replace(devices.cpu(local_size()), memory=memory)


def _least_peak(estimate: Estimate, device: devices.Device) -> float:
    """No GPU has checked the estimates, so only a clear excess refuses a run there."""
    state = sum(estimate.memory[part] for part in ("weights", "gradients", "optimizer"))
    return max(state, estimate.peak * (0.5 if device.is_gpu else 1 - ERROR))


def _largest_micro_batch(work: Workload) -> int:
    """A resumed run keeps its size while that fits, since another would change its last digits."""
    candidate = work.configured
    sizes = micro_sizes(work.config, candidate.degrees)
    options = estimates(work, Candidates.of(replace(candidate, micro=size) for size in sizes))
    room = work.device.memory * (1 - ERROR)
    fitting = [option.candidate.micro for option in options if option.peak <= room] or sizes[:1]
    manifests = CheckpointManager.of_output(work.config.output_folder).manifests()
    stored = next((x.setting("Global.micro_batch_size") for _, x in manifests), None)
    return stored if stored in fitting else max(fitting)
