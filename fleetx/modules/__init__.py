"""The jobs that `Model.module` can name."""

import importlib
import sys
from pathlib import Path

from fleetx.common.console import outliving_the_terminal
from fleetx.common.errors import InputError, suggestion
from fleetx.config import Config
from fleetx.config.parallel import KEYS, Degrees
from fleetx.distributed.startup import started
from fleetx.engine import output
from fleetx.engine.module import Module
from fleetx.engine.trainer import OnGradients, Outcome, Trainer
from fleetx.modules.finetune import GPTFinetuneModule
from fleetx.modules.gpt_training import GPTTraining
from fleetx.modules.instruct import InstructionModule
from fleetx.modules.pretrain import GPTModule

_TRAINED: dict[str, type[Module]] = {"GPTModule": GPTModule, "GPTFinetuneModule": GPTFinetuneModule}


def run_training(config: Config, on_gradients: OnGradients | None = None) -> Outcome:
    config = config.model_copy(deep=True)  # the module fills in what it learns
    build_module = module_class(config)
    with (
        outliving_the_terminal(),
        started(config, watches_one_process=True) as layout,
        output.claimed(output.output_folder(config), layout.control) as folder,
    ):
        return Trainer(build_module(config, layout), folder, on_gradients).run()


def module_class(config: Config) -> type[Module]:
    found = _find(config.model.module)
    if config.model.module in _TRAINED and config.data.train.dataset.name == "InstructionDataset":
        found = InstructionModule
    splits = [name for name in Degrees.of(config).above_one() if name in ("mp", "pp", "sep")]
    if splits and not found.splits_model:
        raise InputError(
            f"{KEYS[splits[0]]} is above 1, but {config.model.module} cannot divide its model; "
            "give those ranks to dp_degree or sharding_degree"
        )
    if config.global_.chooses_micro_batch and not issubclass(found, GPTTraining):
        raise InputError(
            f"Global.micro_batch_size is auto, but the memory that {config.model.module} takes is "
            "unknown; give a number"
        )
    return found


def _find(name: str) -> type[Module]:
    """A built-in module, or a class named by its import path from the working folder."""
    if name in _TRAINED:
        return _TRAINED[name]
    home, _, attribute = name.replace(":", ".").rpartition(".")
    if not home or not all(part.isidentifier() for part in home.split(".")):
        raise InputError(
            f"Model.module is {name}, but only {', '.join(_TRAINED)} or an import path such as "
            f"package.file.Class is supported{suggestion(name, _TRAINED)}"
        )
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        found = getattr(importlib.import_module(home), attribute, None)
    except ModuleNotFoundError as error:
        raise InputError(f"Model.module is {name}, but there is no module {error.name}") from None
    if not (isinstance(found, type) and issubclass(found, Module)):
        raise InputError(f"Model.module is {name}, which is not a subclass of fleetx.Module")
    return found
