"""Training that also writes each step's gradients, as global tensors."""

from pathlib import Path

import paddle
from paddle import nn

from fleetx.checkpoint.manager import CheckpointManager
from fleetx.checkpoint.writer import Contents, write_checkpoint
from fleetx.config import Config
from fleetx.engine.train_step import Gradients, TrainStep
from fleetx.engine.trainer import run_training
from fleetx.objectives import module_class
from fleetx.ops.randomness import paddle_seed


def gradients_of(output: Path) -> CheckpointManager:
    return CheckpointManager(output / "gradients")


def record(config: Config) -> None:
    checkpoints = gradients_of(config.output_folder)

    def write(step: int, train_step: TrainStep, gradients: Gradients) -> None:
        state = {"depends_on_micro_batch": _depends_on_micro_batch(train_step.module.model)}
        contents = Contents(train_step.own_gradients(gradients), [], state, {}, {})
        write_checkpoint(checkpoints.path(step), contents, train_step.layout.control)

    run_training(module_class(config), config, write)


def _depends_on_micro_batch(model: nn.Layer) -> bool:
    """Whether the last pass used a batch norm, or Paddle's generator, which each pass seeds."""
    drawn = paddle.rand([4]).tolist()
    paddle.seed(paddle_seed())
    layers = (type(layer).__name__ for layer in model.sublayers(include_self=True))
    return drawn != paddle.rand([4]).tolist() or any("BatchNorm" in name for name in layers)
