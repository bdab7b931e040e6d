"""What the ranks settle before they build a model: the precision, and their GPUs' ops."""

from fleetx.common.console import log
from fleetx.config.precision import (
    NEEDS_KERNELS,
    PrecisionPolicy,
    why_float32_on_cpu,
    why_float32_on_gpu,
)
from fleetx.config.schema import MixedPrecisionConfig
from fleetx.distributed.control.plane import ControlPlane
from fleetx.distributed.device import on_gpu
from fleetx.ops import gpu
from fleetx.ops.gpu.self_check import Sizes, Verdict, check_model_ops
from fleetx.ops.runtime import native
from fleetx.spec.model import ModelSpec


def settle_precision(
    config: MixedPrecisionConfig, spec: ModelSpec | None, control: ControlPlane
) -> PrecisionPolicy:
    """All ranks call this before they build a model. GPUs also check their fused ops for it."""
    reason = why_float32(config, control)
    # The default type is meant for GPUs, so that one configuration serves a CPU too.
    if reason and (on_gpu() or "dtype" in config.model_fields_set):
        log.info(f"{reason}, so this run uses float32")
    precision = PrecisionPolicy() if reason else PrecisionPolicy.of(config, on_gpu())
    if on_gpu():
        replace_failed_ops(control, check_model_ops(precision.matmuls, Sizes.of(spec)))
    return precision


def why_float32(config: MixedPrecisionConfig, control: ControlPlane) -> str | None:
    """Hosts may have different devices. They compute in 16 bits only if all of them can."""
    if not config.enable:
        return None
    if on_gpu():
        own = why_float32_on_gpu(config, gpu.capability())
    else:
        own = why_float32_on_cpu(config) or (None if native.available() else NEEDS_KERNELS)
    for rank, reason in enumerate(control.all_gather("the precision", own)):
        if reason:
            return f"on rank {rank} {reason}" if rank else reason
    return None


def replace_failed_ops(control: ControlPlane, verdicts: list[Verdict]) -> None:
    """An op that failed its self-check on any rank is replaced on all, so that replicas agree."""
    own = {verdict.op: verdict.text for verdict in verdicts if verdict.has_failed}
    for rank, faults in enumerate(control.all_gather("the self-check of the GPU's ops", own)):
        for op, fault in faults.items():
            if op not in gpu.replaced and control.rank == 0:
                log.warning(
                    f"{op} is replaced by slower ops, since on rank {rank} it {fault}; please "
                    "report this with the output of `fleetx verify -c FILE --device gpu`"
                )
            gpu.replaced.add(op)
