"""The jobs that `Model.module` can name, one file each."""

import importlib
import sys
from pathlib import Path

from fleetx.common.errors import InputError, suggestion
from fleetx.config import Config
from fleetx.config.parallel import KEYS, Degrees
from fleetx.engine.module import Module
from fleetx.modules.classify import GPTFinetuneModule
from fleetx.modules.dpo import DpoModule
from fleetx.modules.instruct import InstructionModule
from fleetx.modules.pretrain import GPTModule

_TRAINED: dict[str, type[Module]] = {"GPTModule": GPTModule, "GPTFinetuneModule": GPTFinetuneModule}
# The data set chooses these.
ANSWER_MODULES: dict[str, type[InstructionModule | DpoModule]] = {
    "InstructionDataset": InstructionModule,
    "PreferenceDataset": DpoModule,
}


def module_class(config: Config) -> type[Module]:
    found = _find(config.model.module)
    if config.model.module in _TRAINED:
        found = ANSWER_MODULES.get(config.data.train.dataset.name, found)
    if beyond := Degrees.of(config).beyond(found.model_axes()):
        raise InputError(
            f"{KEYS[beyond[0]]} is above 1, but {config.model.module} cannot divide its model that "
            "way (Module.splits_model); give those ranks to dp_degree or sharding_degree"
        )
    if config.global_.chooses_micro_batch and found.model_spec(config) is None:
        raise InputError(
            f"Global.micro_batch_size is auto, but the memory that {config.model.module} takes is "
            "unknown; give a number, or give the module a model_spec"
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
