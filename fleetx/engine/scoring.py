"""Validation and the test pass."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fleetx.common.console import log
from fleetx.config.batches import batch_sizes
from fleetx.config.data_section import Split
from fleetx.config.schema import Config
from fleetx.data.samples import Samples
from fleetx.engine.findings import module_metrics
from fleetx.engine.network import Network
from fleetx.engine.output import output_folder
from fleetx.engine.passes import MicroBatch, read_batches


def scored_count(config: Config, split: Split, samples: Samples) -> int:
    """An evaluation scores the first so many samples, each once."""
    limit = config.engine.eval_iters if split == "eval" else config.engine.test_iters
    return (
        len(samples) if limit < 0 else min(len(samples), limit * batch_sizes(config, split).whole)
    )


def score(
    network: Network,
    split: Split,
    samples: Samples,
    on_progress: Callable[[float], None],
    phase: str,
    folder: Callable[[], Path] | None = None,
) -> dict[str, Any]:
    """The loss and the module's metrics. The test pass also writes its predictions in `folder`."""
    module, config = network.module, network.module.config
    size, count = batch_sizes(config, split).whole, scored_count(config, split, samples)

    def with_progress() -> Iterator[list[MicroBatch]]:
        ranges = (range(first, min(first + size, count)) for first in range(0, count, size))
        for batch, micro_batches in read_batches(module, split, samples, ranges):
            on_progress(batch.start / count)
            yield micro_batches

    scores = network.evaluate(with_progress(), phase)
    if (predictions := scores.predictions) is None:
        return {"loss": scores.loss, **scores.terms}

    def write() -> None:
        if path := module.write_predictions(
            folder() if folder else output_folder(config), predictions
        ):
            log.info(f"wrote {len(predictions):,} predictions to {path}")

    if split == "test":
        network.layout.control.on_first("the writing of the predictions", write)
    return {"loss": scores.loss, **scores.terms, **module_metrics(module, split, predictions)}
