"""A user's module with its trained weights."""

from fleetx.checkpoint.reader import Checkpoint
from fleetx.common.errors import InputError
from fleetx.config import Config
from fleetx.data.samples import data_identities
from fleetx.distributed.control.agreement import agree
from fleetx.distributed.layout import Layout
from fleetx.engine.module import Module
from fleetx.engine.network import Network
from fleetx.engine.resume import RunState, changes_since
from fleetx.engine.scoring import score
from fleetx.modules import module_class
from fleetx.modules.trained_weights import find_weights


def trained_network(config: Config, layout: Layout) -> Network:
    config = config.model_copy(deep=True)
    _, config.model.pretrained = find_weights(config, layout.control)
    network = Network(module_class(config)(config, layout))
    source = network.initialise()
    if isinstance(source, Checkpoint):
        _require_same_model(source, network.module)
    return network


def _require_same_model(checkpoint: Checkpoint, module: Module) -> None:
    """Equal shapes do not show that: the module may have fewer blocks, or other heads."""
    is_its_run = RunState.of(checkpoint).identity.get("Model.module") == module.config.model.module
    if is_its_run and (changes := changes_since(checkpoint, module.identity())):
        advice = "Restore those settings, which the config.yaml in the run's folder has"
        raise InputError("\n".join([f"{checkpoint.folder} holds another model:", *changes, advice]))


def evaluate_own_module(config: Config, layout: Layout) -> dict[str, float]:
    """Scores all of the validation split."""
    network = trained_network(config, layout)
    if not (samples := network.module.build_data("eval")):
        raise InputError(f"there is nothing to score; {config.model.module} has no eval samples")
    agree(layout.control, "the data", data_identities({"eval": samples}))
    network.module.config.engine.eval_iters = -1
    return score(network, "eval", samples, lambda done: None, "the eval pass") | {
        "examples": len(samples)
    }
