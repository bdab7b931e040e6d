"""Loads stored weights, and scores a text or a split with them, or predicts a table's labels."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from paddle import Tensor

from fleetx.checkpoint.data_commits import pin_as_trained
from fleetx.checkpoint.lookup import find_weights, is_named_alone
from fleetx.checkpoint.reader import Checkpoint
from fleetx.common.console import log, progress_bar
from fleetx.common.errors import InputError, counted
from fleetx.common.files import json_line, write_keeping
from fleetx.config import Config
from fleetx.config.data_section import Split
from fleetx.config.parallel import batch_sizes
from fleetx.config.resolve import for_inference, warn_of_weight_type
from fleetx.config.transformer import sample_length
from fleetx.data.cache import FileCache
from fleetx.data.finetuning import glue
from fleetx.data.finetuning.dataset import token_unit
from fleetx.data.finetuning.labelled import Labelled, has_text
from fleetx.data.finetuning.packing import PackedBatch, PackedSamples
from fleetx.data.finetuning.predictions import table_with_results
from fleetx.data.kinds import with_rows_of_data
from fleetx.data.pretraining.dataset import needs_tokenizer
from fleetx.data.readers.delimited import Columns
from fleetx.data.readers.finding import find_files, rereadable
from fleetx.data.readers.formats import GUESSED, RECORD_SUFFIXES, Reading
from fleetx.data.readers.tables import read_table
from fleetx.data.samples import Samples, data_identities
from fleetx.distributed.control.agreement import agree
from fleetx.distributed.mesh import Layout
from fleetx.distributed.startup import started
from fleetx.engine import output
from fleetx.engine.evaluation import evaluate, evaluated_count, predict, predict_initially
from fleetx.engine.local_model import LocalModel
from fleetx.engine.module import Losses, Module
from fleetx.engine.resume import RunState, changes_since
from fleetx.evaluation.rows import with_data, with_scoring_of_run
from fleetx.evaluation.text import TextScorer
from fleetx.models.setup import REFERENCE_SCORES, ModelSetup, set_up_reference, set_up_trained
from fleetx.objectives import module_class, objective_class
from fleetx.objectives.classify import Classify
from fleetx.objectives.dpo import Dpo
from fleetx.objectives.objective import Objective
from fleetx.objectives.pretrain import Pretrain
from fleetx.objectives.sft import Sft

_RESULTS = re.compile(rb'\{(".+": [-+.e\w]+, )?"(examples|adjusted_ppl)": .*}\n\Z')  # eval.json
_NO_DATA = "there is nothing to score, since there is no validation split; pass --data FILE"
_BATCHES = 256  # whose outputs are gathered from the ranks at a time


def score(config: Config, data: str | None) -> dict[str, float]:
    """On all of `data`, or else on `Offline_Eval.eval_path`, or else on the validation split."""
    config, reading = with_rows_of_data(config, may_be_absent=data is not None), GUESSED
    if data is not None:
        config = with_data(config, data)
        reading = Reading.of(config.data.section("eval").dataset)
    config = with_scoring_of_run(config)
    if config.offline_eval.eval_path:
        config = for_inference(config)
    else:
        warn_of_weight_type(config, "these rows")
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
    model = LocalModel(module, updates=False)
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
        set_up = partial(set_up_trained, config, self.layout.control, kind.rows == "labelled")
        setup = set_up(needs_tokenizer=kind.rows != "text")
        pin_as_trained(config, _location(setup))  # before anything looks at the data
        if not setup.tokenizer and needs_tokenizer(config):
            setup = set_up(needs_tokenizer=True)
        setup = setup.as_trained()
        if kind is Dpo:  # a file for DPO asks for rewards, and is told if there can be none
            wants_rewards = not (self.has_new_data or is_named_alone(config))
            has_reference = any(_location(setup).glob(REFERENCE_SCORES.format("*")))
            kind = Rewards if wants_rewards or has_reference else Preferences
        return kind(config, self.layout, setup)

    def _by_reference(self, trained: Objective, samples: Samples) -> np.ndarray:
        """That model is gone again before the trained one loads."""
        reference = set_up_reference(self.config, trained.setup, self.layout.control)
        module = type(trained)(self.config, self.layout, reference)
        return predict_initially(LocalModel(module, updates=False), samples)


def _location(setup: ModelSetup) -> Path:
    assert setup.pretrained
    return Path(setup.pretrained.weights.location)


def _require_same_model(checkpoint: Checkpoint, module: Module) -> None:
    """Equal shapes do not show that: a user's module may have fewer blocks, or other heads."""
    is_its_run = RunState.of(checkpoint).identity.get("Model.module") == module.config.model.module
    if is_its_run and (changes := changes_since(checkpoint, module.identity())):
        advice = "Restore those settings from the config.yaml in the run's folder"
        raise InputError("\n".join([f"{checkpoint.folder} holds another model:", *changes, advice]))


class Preferences(Objective):
    """How often the model finds the chosen answer the likelier."""

    rows = "preferences"
    reads_only_targets = True

    def loss(self, batch: PackedBatch, hidden: Tensor) -> Losses:
        return _preferences(self, batch, hidden)

    def summarize(self, scores: dict[str, Any]) -> dict[str, Any]:
        return scores | {"loss": None}


class Rewards(Dpo):
    """The same, with DPO's loss and rewards."""

    reads_only_targets = True

    def loss(self, batch: PackedBatch, hidden: Tensor) -> Losses:
        losses = super().loss(batch, hidden)
        return replace(losses, terms={**_preferences(self, batch, hidden).terms, **losses.terms})


def _preferences(objective: Objective, batch: PackedBatch, hidden: Tensor) -> Losses:
    chosen, rejected = sums = objective.log_probs(batch, hidden)
    means = sums / objective.lengths(batch)  # sums favour short answers
    return objective.mean_of(
        -chosen,
        accuracy=chosen > rejected,
        normalized_accuracy=means[0] > means[1],
        log_prob_chosen=chosen,
        log_prob_rejected=rejected,
    )


def predict_table(
    config: Config, layout: Layout, source: str, reading: Reading, path: Path
) -> Path:
    """Returns the file that it wrote. An earlier file of that name gets a number."""
    task = glue.task_of(config.data.train.dataset)
    found = find_files(source, RECORD_SUFFIXES, reading)
    if any(path.exists() and path.samefile(file) for file in found.files):
        raise InputError(f"{path} is an input; choose another --output")
    found.warn()
    cache = FileCache()

    def rows() -> Iterator[Labelled]:
        for file in map(rereadable, found.files):
            for row in read_table(file, Columns(task.texts), reading):
                yield Labelled(row.where, tuple(map(str, row.cells)), "", row.record)

    setup = set_up_trained(config, layout.control, classifier=True).as_trained()
    module = Classify(config, layout, setup)
    length = sample_length(setup.config, config.data.train.dataset.max_seq_len)
    with cache.reading(found.files):
        examples = module.data.examples_of(_checked(found.name, rows()), length)
    samples = PackedSamples(source, examples, token_unit(config), None)
    agree(layout.control, "the data", data_identities({"test": samples}))
    outputs = _outputs(loaded(module), samples)

    def write() -> str:
        with cache.reading(found.files):
            content = table_with_results(
                path, outputs, module.config.model.labels or [], rows, task
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        written = write_keeping(path, content, lambda head: True)
        log.info(f"wrote {counted(len(samples), 'row')}")
        return str(written)

    return Path(layout.control.on_first("the writing of the predictions", write))


def _checked(source: str, rows: Iterable[Labelled]) -> Iterator[Labelled]:
    count, blank, first_blank = 0, 0, ""
    for row in rows:
        count += 1
        if not has_text(row.texts):
            blank, first_blank = blank + 1, first_blank or row.where
        yield row
    if not count:
        raise InputError(f"{source} has no rows")
    if blank:
        shown = counted(blank, "row")
        log.warning(f"no text, and so no prediction, in {shown}; the first is {first_blank}")


def _outputs(model: LocalModel, samples: PackedSamples) -> np.ndarray:
    everything, parts = range(len(samples)), []
    step = _BATCHES * batch_sizes(model.module.config, "train").whole
    with progress_bar("predicting") as on_progress:
        for first in everything[::step]:
            on_progress(first / len(samples))
            part = predict(model, samples, everything[first : first + step], "the predictions")
            parts.append(np.array(part, np.float32)[:, :-1])
    return np.concatenate(parts)
