"""Evaluates trained weights on their own kind of data."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from fleetx.checkpoint.lookup import find_weights
from fleetx.checkpoint.reader import Checkpoint
from fleetx.common.console import log, progress_bar
from fleetx.common.errors import InputError
from fleetx.config import Config
from fleetx.config.data_section import Split
from fleetx.data.samples import Samples, data_identities
from fleetx.distributed.control.agreement import agree
from fleetx.distributed.mesh import Layout
from fleetx.engine.evaluation import evaluate, predict_initially
from fleetx.engine.local_model import LocalModel
from fleetx.engine.module import Module
from fleetx.engine.resume import RunState, changes_since
from fleetx.models.setup import set_up_reference, set_up_trained
from fleetx.objectives import module_class, objective_class

_WHOLE_SPLIT = {"Engine.eval_iters": -1}


def evaluate_finetuned(config: Config, layout: Layout) -> dict[str, float]:
    """Scores Data.Eval. A classifier then makes the test pass, whose results start with test_."""
    config, classifies = config.updated(_WHOLE_SPLIT), config.data.train.dataset.rows == "labelled"
    setup = set_up_trained(config, layout.control, classifier=classifies)
    kind = objective_class(config)
    module = kind(config, layout, setup)
    splits: list[Split] = ["eval", "test"] if classifies and config.engine.test_iters else ["eval"]
    data: dict[Split, Any] = {split: x for split in splits if (x := module.build_data(split))}
    agree(layout.control, "the data", data_identities(data))
    if not data:
        raise InputError("there is nothing to score; give Data.Eval a dataset, or Train a split")

    def predict_untrained(samples: Samples) -> np.ndarray:
        """That model is gone again before the trained one loads."""
        reference = set_up_reference(config, setup, layout.control)
        return predict_initially(LocalModel(kind(config, layout, reference)), samples)

    assert setup.pretrained
    module.use_initial_weights(data, predict_untrained, Path(setup.pretrained.weights.location))
    log.info(f"loading {setup.describe()['weights']}")
    setup.require_room_for_weights(layout)
    model = LocalModel(module)
    model.initialize()
    results: dict[str, float] = {}
    for split, samples in data.items():
        scores = _evaluate(model, split, samples)
        scores |= {"ppl": math.exp(min(scores["loss"], 700))} if config.objective == "sft" else {}
        scores |= {"examples": getattr(samples, "example_count", len(samples))}
        prefix = "test_" if split == "test" else ""
        results |= {prefix + name: value for name, value in scores.items() if value is not None}
    return results


def evaluate_own_module(config: Config, layout: Layout) -> dict[str, float]:
    """Scores all of the validation split."""
    model = load_own_module(config.updated(_WHOLE_SPLIT), layout)
    if not (samples := model.module.build_data("eval")):
        raise InputError(f"there is nothing to score; {config.model.module} has no eval samples")
    agree(layout.control, "the data", data_identities({"eval": samples}))
    return _evaluate(model, "eval", samples) | {"examples": len(samples)}


def load_own_module(config: Config, layout: Layout) -> LocalModel:
    """A user's module with its trained weights."""
    _, location = find_weights(config, layout.control)
    config = config.updated({"Model.pretrained": location}).model_copy(deep=True)
    model = LocalModel(module_class(config)(config, layout))
    if isinstance(source := model.initialize(), Checkpoint):
        _require_same_model(source, model.module)
    return model


def _require_same_model(checkpoint: Checkpoint, module: Module) -> None:
    """Equal shapes do not show that: the module may have fewer blocks, or other heads."""
    is_its_run = RunState.of(checkpoint).identity.get("Model.module") == module.config.model.module
    if is_its_run and (changes := changes_since(checkpoint, module.identity())):
        advice = "Restore those settings from the config.yaml in the run's folder"
        raise InputError("\n".join([f"{checkpoint.folder} holds another model:", *changes, advice]))


def _evaluate(model: LocalModel, split: Split, samples: Samples) -> dict[str, float]:
    with progress_bar(split) as on_progress:
        return evaluate(model, split, samples, on_progress, f"the {split} pass")
