"""A finetuned model's loss and metrics on its own kind of data."""

import math

from rich.progress import BarColumn, TimeRemainingColumn

from fleetx.common.console import log, progress_bars
from fleetx.common.errors import InputError
from fleetx.config.data_section import Split
from fleetx.config.schema import Config
from fleetx.data.packing import PackedSamples
from fleetx.data.samples import data_identities
from fleetx.distributed.control.agreement import agree
from fleetx.distributed.layout import Layout
from fleetx.engine.network import Network
from fleetx.engine.scoring import score
from fleetx.modules.finetune import GPTFinetuneModule
from fleetx.modules.instruct import InstructionModule
from fleetx.modules.trained_weights import trained_setup


def evaluate_finetuned(config: Config, layout: Layout) -> dict[str, float]:
    """Scores Data.Eval. A classifier then makes the test pass, whose results start with test_."""
    classifies = config.data.train.dataset.is_labelled
    setup = trained_setup(config, layout.control, classifier=classifies)
    module = (GPTFinetuneModule if classifies else InstructionModule)(config, layout, setup)
    splits: list[Split] = ["eval", "test"] if classifies and config.engine.test_iters else ["eval"]
    config.engine.eval_iters = -1
    data = {split: samples for split in splits if (samples := module.build_data(split))}
    agree(layout.control, "the data", data_identities(data))
    if not data:
        raise InputError("there is nothing to score; give Data.Eval a dataset, or Train a split")
    log.info(f"loading {setup.describe()['weights']}")
    network = Network(module)
    network.initialise()
    results: dict[str, float] = {}
    for split, samples in data.items():
        prefix = "test_" if split == "test" else ""
        results |= {prefix + key: value for key, value in _score(network, split, samples).items()}
    return results


def _score(network: Network, split: Split, samples: PackedSamples) -> dict[str, float]:
    with progress_bars(split, BarColumn(), TimeRemainingColumn()) as bars:
        bar = bars.add_task("", total=1)
        scores = score(
            network,
            split,
            samples,
            lambda done: bars.update(bar, completed=done),
            f"the {split} pass",
        )
    if isinstance(network.module, InstructionModule):
        scores["ppl"] = math.exp(min(scores["loss"], 700))
    known = {name: value for name, value in scores.items() if value is not None}
    return known | {"examples": samples.example_count}
