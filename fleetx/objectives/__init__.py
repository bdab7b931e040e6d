"""What the built-in transformer can be trained for, one file each. `Model.objective` chooses."""

from fleetx.common.errors import InputError
from fleetx.config import Config
from fleetx.config.objectives import OBJECTIVE, import_class, require_rows, rows_of
from fleetx.config.parallel import KEYS, Degrees
from fleetx.engine.module import Module
from fleetx.objectives.classify import Classify
from fleetx.objectives.distill import Distill
from fleetx.objectives.dpo import Dpo
from fleetx.objectives.grpo import Grpo
from fleetx.objectives.objective import Objective
from fleetx.objectives.pretrain import Pretrain
from fleetx.objectives.sft import Sft

_OURS: dict[str, type[Objective]] = {
    "pretrain": Pretrain,
    "sft": Sft,
    "dpo": Dpo,
    "classify": Classify,
    "grpo": Grpo,
    "distill": Distill,
}


def objective_class(config: Config) -> type[Objective]:
    name = config.objective
    found = _OURS.get(name) or import_class(OBJECTIVE, name, _OURS)
    if not issubclass(found, Objective):
        raise InputError(f"{OBJECTIVE} is {name}, which is not a subclass of fleetx.Objective")
    if found.loss is Objective.loss:
        raise InputError(f"{OBJECTIVE} is {name}, which has no method loss(self, batch, hidden)")
    require_rows(config, rows_of(found))
    return found


def module_class(config: Config) -> type[Module]:
    """The objective, or the user's module."""
    if config.model.is_built_in:
        return objective_class(config)
    name = config.model.module
    found = import_class("Model.module", name, ["GPTModule", "GPTFinetuneModule"])
    if not issubclass(found, Module):
        raise InputError(f"Model.module is {name}, which is not a subclass of fleetx.Module")
    if beyond := Degrees.of(config).beyond(found.model_axes()):
        raise InputError(
            f"{KEYS[beyond[0]]} is above 1, but {name} cannot divide its model that way "
            "(Module.splits_model); give those ranks to dp_degree or sharding_degree"
        )
    if config.global_.chooses_micro_batch and found.model_spec(config) is None:
        raise InputError(
            f"Global.micro_batch_size is auto, but the memory that {name} takes is unknown; give "
            "a number, or give the module a model_spec"
        )
    return found
