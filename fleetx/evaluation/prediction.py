"""Adds a trained classifier's results to a table."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from fleetx.common.console import log, progress_bar
from fleetx.common.errors import InputError, counted
from fleetx.common.files import write_keeping
from fleetx.config import Config
from fleetx.config.batches import batch_sizes
from fleetx.config.transformer import sample_length
from fleetx.data.cache import FileCache
from fleetx.data.finetuning import glue
from fleetx.data.finetuning.dataset import token_unit
from fleetx.data.finetuning.labelled import Labelled, has_text
from fleetx.data.finetuning.packing import PackedSamples
from fleetx.data.finetuning.predictions import table_with_results
from fleetx.data.readers.delimited import Columns
from fleetx.data.readers.finding import find_files, rereadable
from fleetx.data.readers.formats import RECORD_SUFFIXES, Reading
from fleetx.data.readers.tables import read_table
from fleetx.data.samples import data_identities
from fleetx.distributed.control.agreement import agree
from fleetx.distributed.mesh import Layout
from fleetx.engine.evaluation import predict
from fleetx.engine.local_model import LocalModel
from fleetx.evaluation.driver import loaded
from fleetx.models.setup import set_up_trained
from fleetx.objectives.classify import Classify

_BATCHES = 256  # whose outputs are gathered from the ranks at a time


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

    setup = set_up_trained(config, layout.control, classifier=True)
    module = Classify(config, layout, setup)
    length = sample_length(setup.config, config.data.train.dataset.max_seq_len)
    with cache.reading(found.files):
        examples = module.data.examples_of(_checked(source, rows()), length)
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
