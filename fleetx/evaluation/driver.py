"""Loads stored weights, scores them on a text or on a split, and writes eval.json."""

import math
import re
from functools import partial
from pathlib import Path

import numpy as np

from fleetx.checkpoint.lookup import find_weights, is_named_alone
from fleetx.checkpoint.reader import Checkpoint
from fleetx.common.console import log, progress_bar
from fleetx.common.errors import InputError
from fleetx.common.files import json_line, write_keeping
from fleetx.config import Config
from fleetx.config.data_section import Split
from fleetx.config.resolve import for_inference
from fleetx.data.pretraining.dataset import needs_tokenizer
from fleetx.data.readers.formats import GUESSED, Reading
from fleetx.data.samples import Samples, data_identities
from fleetx.distributed.control.agreement import agree
from fleetx.distributed.mesh import Layout
from fleetx.distributed.startup import started
from fleetx.engine import output
from fleetx.engine.evaluation import evaluate, evaluated_count, predict_initially
from fleetx.engine.local_model import LocalModel
from fleetx.engine.module import Module
from fleetx.engine.resume import RunState, changes_since
from fleetx.evaluation.pairs import Preferences, Rewards
from fleetx.evaluation.rows import with_data
from fleetx.evaluation.text import TextScorer
from fleetx.models.setup import REFERENCE_SCORES, ModelSetup, set_up_reference, set_up_trained
from fleetx.objectives import module_class, objective_class
from fleetx.objectives.dpo import Dpo
from fleetx.objectives.objective import Objective
from fleetx.objectives.pretrain import Pretrain
from fleetx.objectives.sft import Sft

_RESULTS = re.compile(rb'\{(".+": [-+.e\w]+, )?"(examples|adjusted_ppl)": .*}\n\Z')  # eval.json
_NO_DATA = "there is nothing to score, since there is no validation split; pass --data FILE"


def score(config: Config, data: str | None) -> dict[str, float]:
    """On all of `data`, or else on `Offline_Eval.eval_path`, or else on the validation split."""
    reading = GUESSED
    if data is not None:
        config = with_data(config, data)
        reading = Reading.of(config.data.section("eval").dataset)
    if config.offline_eval.eval_path:
        config = for_inference(config)
    elif (weight_type := config.generation.weight_type) != "float32":
        log.warning(f"Generation.weight_type is {weight_type}, which has no effect on these rows")
    with started(config) as layout:
        scorer = (
            TextScorer(config, layout, reading)
            if config.offline_eval.eval_path
            else _SplitScorer(config, layout, has_new_data=data is not None)
        )
        folder = config.output_folder
        check = partial(output.require_writable, folder)
        layout.control.on_first("the check of the output folder", check)
        results = scorer.run()
        if layout.world.rank == 0:
            path = write_keeping(folder / "eval.json", json_line(results).encode(), _RESULTS.match)
            log.info(f"the results are in {path}")
    return results


def own_module(config: Config, layout: Layout) -> Module:
    """A user's module, which will start from its trained weights."""
    _, location = find_weights(config, layout.control)
    config = config.updated({"Model.pretrained": location}).model_copy(deep=True)
    return module_class(config)(config, layout)


def loaded(module: Module) -> LocalModel:
    """This rank's part of the model, with the stored weights."""
    if isinstance(module, Objective):
        log.info(f"loading {module.describe()['weights']}")
        module.setup.require_room_for_weights(module.layout)
    model = LocalModel(module)
    if isinstance(source := model.initialize(), Checkpoint):
        _require_same_model(source, module)
    return model


class _SplitScorer:
    """Scores the validation split as training does. Of a run's own, also a classifier's test."""

    def __init__(self, config: Config, layout: Layout, has_new_data: bool) -> None:
        if not (config.origins.is_override("Engine.eval_iters") and config.engine.eval_iters):
            config = config.updated({"Engine.eval_iters": -1})
        self.config, self.layout, self.has_new_data = config, layout, has_new_data
        rows, is_built_in = config.data.train.dataset.rows, config.model.is_built_in
        if is_built_in and rows == "text" and not config.data.has_part("eval"):
            raise InputError(_NO_DATA)  # before any weights are downloaded
        self.module = self._objective() if is_built_in else own_module(config, layout)
        has_test = is_built_in and rows == "labelled" and config.engine.test_iters
        wanted: list[Split] = ["eval", "test"] if has_test and not has_new_data else ["eval"]
        self.splits = {split: x for split in wanted if (x := self.module.build_data(split))}
        agree(layout.control, "the data", data_identities(self.splits))
        if not self.splits:
            raise InputError(_NO_DATA)

    def run(self) -> dict[str, float]:
        if isinstance(module := self.module, Objective):
            # The reference's scores that a run has stored are in that run's precision.
            stored = None if self.has_new_data else _location(module.setup)
            module.use_initial_weights(self.splits, partial(self._by_reference, module), stored)
        model, results = loaded(module), dict[str, float]()
        for split, samples in self.splits.items():
            with progress_bar(split) as on_progress:
                scores = evaluate(model, split, samples, on_progress, f"the {split} pass")
            if type(module) in (Sft, Pretrain):
                scores["ppl"] = math.exp(min(scores["loss"], 700))
            count = evaluated_count(module.config, split, samples)
            scores["examples"] = getattr(samples, "example_count", count)
            prefix = "test_" if split == "test" else ""
            results |= {prefix + name: value for name, value in scores.items() if value is not None}
        return results

    def _objective(self) -> Module:
        config, kind = self.config, objective_class(self.config)
        tokenizes = kind.rows != "text" or needs_tokenizer(config)
        setup = set_up_trained(config, self.layout.control, kind.rows == "labelled", tokenizes)
        if kind is Dpo:  # a file for DPO asks for rewards, and is told if there can be none
            wants_rewards = not (self.has_new_data or is_named_alone(config))
            has_reference = any(_location(setup).glob(REFERENCE_SCORES.format("*")))
            kind = Rewards if wants_rewards or has_reference else Preferences
        return kind(config, self.layout, setup)

    def _by_reference(self, trained: Objective, samples: Samples) -> np.ndarray:
        """That model is gone again before the trained one loads."""
        reference = set_up_reference(self.config, trained.setup, self.layout.control)
        module = type(trained)(self.config, self.layout, reference)
        return predict_initially(LocalModel(module), samples)


def _location(setup: ModelSetup) -> Path:
    assert setup.pretrained
    return Path(setup.pretrained.weights.location)


def _require_same_model(checkpoint: Checkpoint, module: Module) -> None:
    """Equal shapes do not show that: a user's module may have fewer blocks, or other heads."""
    is_its_run = RunState.of(checkpoint).identity.get("Model.module") == module.config.model.module
    if is_its_run and (changes := changes_since(checkpoint, module.identity())):
        advice = "Restore those settings from the config.yaml in the run's folder"
        raise InputError("\n".join([f"{checkpoint.folder} holds another model:", *changes, advice]))
