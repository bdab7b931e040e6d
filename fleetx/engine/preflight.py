"""Checks that a model with a spec suits the layout and fits in memory, before it is built."""

from dataclasses import dataclass, replace
from functools import partial

import paddle

from fleetx.checkpoint.manager import CheckpointManager
from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.common.machine import in_units, local_size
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
from fleetx.planner.report import duration, peak_in_words
from fleetx.planner.search import Estimate, estimates
from fleetx.planner.workload import Workload

_ERROR = 0.15  # by which an estimate may be off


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
    if config.global_.chooses_micro_batch:
        longest = _with_longest_samples(work, samples, type(module).prepare is not Module.prepare)
        size = control.on_first(
            "the choice of the micro-batch", partial(_largest_micro_batch, longest)
        )
        work = replace(work, config=with_batch(config, work.batch, size))
    (estimate,) = estimates(work, Candidates.of([work.configured]))
    shortage = (
        f"training takes about {peak_in_words(estimate)}, and a device has room for "
        f"{in_units(work.device.memory)}; `fleetx plan` lists the layouts and micro-batches "
        "that fit"
    )
    if _least_peak(estimate, work.device) > work.device.memory:
        raise InputError(shortage)
    if estimate.peak > work.device.memory:
        log.warning(shortage)
    summary = f"{duration(estimate.seconds)} per step, {peak_in_words(estimate)}"
    return Preflight(work.config, spec.flops_per_token(work.span), summary)


def _with_longest_samples(work: Workload, samples: Samples, may_generate: bool) -> Workload:
    allowed = work.spec.sample_length(work.config.data.train.dataset.max_seq_len)
    length = max(samples.longest or allowed, allowed if may_generate else 0)
    span = work.span * length // work.length if samples.longest else work.span
    return replace(work, length=length, span=span)


def _own_device(control: ControlPlane) -> devices.Device:
    memory = device_memory(control)
    if on_gpu():
        name = paddle.device.cuda.get_device_name()
        return devices.gpu(name, memory, local_size(), gpu.capability())
    return replace(devices.cpu(local_size()), memory=memory)


def _least_peak(estimate: Estimate, device: devices.Device) -> float:
    """No GPU has checked the estimates, so only a clear excess refuses a run there."""
    state = sum(estimate.memory[part] for part in ("weights", "gradients", "optimizer"))
    return max(state, estimate.peak * (0.5 if device.is_gpu else 1 - _ERROR))


def _largest_micro_batch(work: Workload) -> int:
    """A resumed run keeps its size while that fits, since another would change its last digits."""
    candidate = work.configured
    sizes = micro_sizes(work.config, candidate.degrees)
    options = estimates(work, Candidates.of(replace(candidate, micro=size) for size in sizes))
    room = work.device.memory * (1 - _ERROR)
    fitting = [option.candidate.micro for option in options if option.peak <= room] or sizes[:1]
    manifests = CheckpointManager.of_output(work.config.output_folder).manifests()
    stored = next((x.setting("Global.micro_batch_size") for _, x in manifests), None)
    return stored if stored in fitting else max(fitting)
