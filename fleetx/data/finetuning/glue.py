"""The files of GLUE's nine tasks, as distributed."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fleetx.common.errors import InputError, either
from fleetx.config.data_section import DataConfig, DatasetConfig, Split
from fleetx.config.objective_sections import MetricName
from fleetx.data.readers.downloads import local_copies
from fleetx.data.readers.finding import Found, listing_of
from fleetx.data.readers.formats import plain_name

_ENTAILMENT = ("entailment", "not_entailment")
_PAIR = ("sentence1", "sentence2")


@dataclass(frozen=True)
class Task:
    texts: tuple[str, ...]  # the columns
    label: str = "label"
    labels: tuple[str, ...] = ("0", "1")  # none for regression
    metric: MetricName = "Accuracy"
    header: tuple[str, ...] | None = None  # for files without one
    dev: str = "dev"
    has_broken_rows: bool = False
    no_label: str | None = None  # what marks a row whose labellers did not agree
    is_glue: bool = False


_glue = partial(Task, is_glue=True)
TASKS = {
    "CoLA": _glue(("sentence",), metric="Mcc", header=("source", "label", "mark", "sentence")),
    "SST2": _glue(("sentence",)),
    "MRPC": _glue(("#1 String", "#2 String"), "Quality", metric="AccuracyAndF1"),
    "QQP": _glue(
        ("question1", "question2"), "is_duplicate", metric="AccuracyAndF1", has_broken_rows=True
    ),
    "STSB": _glue(_PAIR, "score", (), "PearsonAndSpearman"),
    "MNLI": _glue(
        _PAIR,
        "gold_label",
        ("contradiction", "entailment", "neutral"),
        dev="dev_matched",
        no_label="-",
    ),
    "QNLI": _glue(("question", "sentence"), labels=_ENTAILMENT),
    "RTE": _glue(_PAIR, labels=_ENTAILMENT),
    "WNLI": _glue(_PAIR),
}


def task_of(dataset: DatasetConfig) -> Task:
    """GLUE's, or that of a user's table."""
    texts = tuple(filter(None, [dataset.text_field, dataset.text_pair_field]))
    return TASKS.get(dataset.name) or Task(texts, dataset.label_field)


def find_sources(data: DataConfig, split: Split) -> list[Found]:
    """A section that is left out gets the split's usual file, if the folder has it."""
    dataset, is_named = data.section(split).dataset, getattr(data, split) is not None
    if not dataset.input_dir:
        raise InputError(f"{dataset.name} has no data; pass -o Data.Train.dataset.input_dir=FOLDER")
    dev = task_of(dataset).dev
    name = {"train": "train", "eval": dev, "test": dev.replace("dev", "test")}[split]
    if is_named and isinstance(dataset.split, str):
        name = dataset.split
    files = (_find_file(root, name, is_named) for root in dataset.paths)
    return [Found(str(file), local_copies([file])) for file in files if file]


def _find_file(root: Path, name: str, needed: bool) -> Path | None:
    """`root` may also be the file itself."""
    if (listing := listing_of(root)).kind == "file":
        return listing.files[0] if needed else None
    files = {plain_name(path): path for path in listing.files if path.parent == listing.root}
    found = files.get(name.lower().removesuffix(".tsv") + ".tsv")
    if found is None and needed:
        others = [file.removesuffix(".tsv") for file in files if file.endswith(".tsv")]
        hint = f"; dataset.split may be {either(others)}" if others else ""
        raise InputError(f"{root} holds no {name}.tsv{hint}")
    return found
