"""The commands as functions."""

from typing import TYPE_CHECKING

from fleetx.common.machine import hush_paddle_import
from fleetx.config import Config

if TYPE_CHECKING:
    from fleetx.engine.trainer import Outcome


def train(config: Config) -> "Outcome":
    """Runs or resumes the training that `config` describes. Raises InputError for bad input."""
    hush_paddle_import()
    from fleetx.distributed.startup import start
    from fleetx.engine import output
    from fleetx.engine.trainer import Trainer
    from fleetx.modules import module_class

    config = config.model_copy(deep=True)  # the module fills in what it learns
    build_module = module_class(config)
    layout = start(config)
    with output.claimed(output.output_folder(config), layout.world):
        return Trainer(build_module(config, layout)).run()
