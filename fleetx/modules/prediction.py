"""Adds a trained classifier's results to a table."""

from itertools import chain
from pathlib import Path

from fleetx.common.console import log
from fleetx.common.errors import InputError, counted
from fleetx.config import Config
from fleetx.config.transformer import sample_length
from fleetx.data.finetuning import glue
from fleetx.data.finetuning.dataset import token_unit
from fleetx.data.finetuning.labelled import Labelled
from fleetx.data.finetuning.packing import PackedSamples
from fleetx.data.finetuning.predictions import write_table
from fleetx.data.readers.finding import find_files
from fleetx.data.readers.formats import RECORD_SUFFIXES, Reading
from fleetx.data.readers.tables import read_table
from fleetx.data.samples import data_identities
from fleetx.distributed.control.agreement import agree
from fleetx.distributed.mesh import Layout
from fleetx.engine.evaluation import predict_initially
from fleetx.engine.local_model import LocalModel
from fleetx.models.setup import set_up_trained
from fleetx.modules.classify import GPTFinetuneModule


def predict_table(
    config: Config, layout: Layout, source: str, reading: Reading, path: Path
) -> Path:
    """Returns the file that it wrote."""
    task = glue.task_of(config.data.train.dataset)
    rows = _read(source, reading, task, path)
    setup = set_up_trained(config, layout.control, classifier=True)
    module = GPTFinetuneModule(config, layout, setup)
    length = sample_length(setup.config, config.data.train.dataset.max_seq_len)
    samples = PackedSamples(source, module.samples_of(rows, length), token_unit(config), None)
    agree(layout.control, "the data", data_identities({"test": samples}))
    log.info(f"loading {setup.describe()['weights']}")
    setup.require_room_for_weights(layout)
    outputs = predict_initially(LocalModel(module), samples)[:, :-1]

    def write() -> str:
        written = write_table(path, outputs, module.config.model.labels or [], rows, task)
        log.info(f"wrote {counted(len(rows), 'row')}")
        return str(written)

    return Path(layout.control.on_first("the writing of the predictions", write))


def _read(source: str, reading: Reading, task: glue.Task, output: Path) -> list[Labelled]:
    found = find_files(source, RECORD_SUFFIXES, reading)
    if any(output.exists() and output.samefile(file) for file in found.files):
        raise InputError(f"{output} is an input; choose another --output")
    found.warn()
    texts = task.texts
    tables = (
        read_table(x, texts, len(texts), reading=reading, keeps_all=True) for x in found.files
    )
    rows = [Labelled(x.where, tuple(map(str, x.cells)), "", x.record) for x in chain(*tables)]
    if not rows:
        raise InputError(f"{source} has no rows")
    if blank := [row.where for row in rows if not "".join(row.texts).strip()]:
        count = counted(len(blank), "row")
        log.warning(f"no text, and so no prediction, in {count}; the first is {blank[0]}")
    return rows
