"""Records each step's gradients as global tensors, and tells how two recorded runs differ."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import paddle
from paddle import nn

from fleetx.checkpoint.manager import CheckpointManager
from fleetx.checkpoint.reader import Checkpoint
from fleetx.checkpoint.writer import Contents, write_checkpoint
from fleetx.config import Config
from fleetx.distributed.control.plane import ControlPlane
from fleetx.distributed.parameters.shard import Shard
from fleetx.engine.output import METRICS
from fleetx.engine.reporting.records import MetricsFile
from fleetx.engine.train_step import Gradients, TrainStep
from fleetx.engine.trainer import run_training
from fleetx.objectives import module_class
from fleetx.ops.runtime.randomness import paddle_seed
from fleetx.spec.feed_forward import SELECTION_BIAS

TOLERANCE = 1e-4  # a right layout differs by about 1e-6
# A 16-bit gradient differs by a tenth of this, and by more where the samples' nearly cancel.
TOLERANCES = {"float32": TOLERANCE, "float16": 2e-2, "bfloat16": 1e-1}
# Times the tolerance and the whole gradient's norm; a key's bias has no other gradient than that.
_NOISE = 1e-2


def gradients_of(output: Path) -> CheckpointManager:
    return CheckpointManager(output / "gradients")


def record(config: Config) -> None:
    checkpoints = gradients_of(config.output_folder)

    def write(step: int, train_step: TrainStep, gradients: Gradients) -> None:
        state = {"depends_on_micro_batch": _depends_on_micro_batch(train_step.module.model)}
        # A selection bias has no gradient. Its values show the moves of the earlier steps.
        tensors = train_step.own_gradients(gradients) + train_step.own_untrained(SELECTION_BIAS)
        contents = Contents(tensors, [], state, {}, {})
        write_checkpoint(checkpoints.path(step), contents, train_step.layout.control)

    module = module_class(config)
    run_training(type(module.__name__, (module,), {"is_small_copy": True}), config, write)


def _depends_on_micro_batch(model: nn.Layer) -> bool:
    """Whether the last pass used a batch norm, or Paddle's generator, which each pass seeds."""
    drawn = paddle.rand([4]).tolist()
    paddle.seed(paddle_seed())
    layers = (type(layer).__name__ for layer in model.sublayers(include_self=True))
    return drawn != paddle.rand([4]).tolist() or any("BatchNorm" in name for name in layers)


@dataclass(frozen=True)
class Difference:
    step: int
    name: str  # a tensor's, or a report's field
    size: float  # relative; infinite if one side lacks it, or is not finite


def gradient_differences(
    output: Path, reference: Path, tolerance: float = TOLERANCE
) -> list[Difference]:
    """For each of `output`'s steps and each tensor, in the model's order, relative to its norm."""
    differences = []
    for step, path in gradients_of(output).paths().items():
        found, expected = _tensors(path), _tensors(gradients_of(reference).path(step))
        noise = _NOISE * tolerance * math.hypot(*map(np.linalg.norm, expected.values()))
        for name in expected | found:
            size = _relative(found.get(name), expected.get(name), noise)
            differences.append(Difference(step, name, size))
    return differences


def report_differences(output: Path, reference: Path, field: str) -> list[Difference]:
    """For each report that has the field, from `output`'s first step on."""
    found, expected = (
        {(x["step"], x["split"]): x[field] for x in MetricsFile(run / METRICS) if field in x}
        for run in (output, reference)
    )
    differences, start = [], min(found, default=[0])[0]
    for step, split in expected | found:
        own, other = [run.get((step, split), math.nan) for run in (found, expected)]
        has_labels = split == "train" or (own, other) != (None, None)
        if step >= start and has_labels:
            size = _relative(np.array(own, float), np.array(other, float), noise=0)
            differences.append(Difference(step, f"{split} {field}", size))
    return differences


def _tensors(path: Path) -> dict[str, np.ndarray]:
    checkpoint = Checkpoint(path, ControlPlane())
    wholes = (Shard.whole(name, shape) for name, shape in checkpoint.shapes.items())
    return {whole.name: checkpoint.read(whole).astype(np.float64) for whole in wholes}


def _relative(found: np.ndarray | None, expected: np.ndarray | None, noise: float) -> float:
    if found is None or expected is None or found.shape != expected.shape:
        return math.inf
    sizes = [float(np.linalg.norm(values)) for values in (found - expected, expected, found)]
    if not math.isfinite(sum(sizes)):
        return math.inf
    return 0.0 if max(sizes[1:]) <= noise else sizes[0] / (sizes[1] or sizes[2])
