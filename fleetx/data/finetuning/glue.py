"""The files of GLUE's nine tasks, as distributed."""

from dataclasses import dataclass
from pathlib import Path

from fleetx.common.errors import InputError, either
from fleetx.config.data_section import DatasetConfig, Split
from fleetx.config.model_section import MetricName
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


TASKS = {
    "CoLA": Task(("sentence",), metric="Mcc", header=("source", "label", "mark", "sentence")),
    "SST2": Task(("sentence",)),
    "MRPC": Task(("#1 String", "#2 String"), "Quality", metric="AccuracyAndF1"),
    "QQP": Task(
        ("question1", "question2"), "is_duplicate", metric="AccuracyAndF1", has_broken_rows=True
    ),
    "STSB": Task(_PAIR, "score", (), "PearsonAndSpearman"),
    "MNLI": Task(
        _PAIR,
        "gold_label",
        ("contradiction", "entailment", "neutral"),
        dev="dev_matched",
        no_label="-",
    ),
    "QNLI": Task(("question", "sentence"), labels=_ENTAILMENT),
    "RTE": Task(_PAIR, labels=_ENTAILMENT),
    "WNLI": Task(_PAIR),
}


def task_of(dataset: DatasetConfig) -> Task:
    """GLUE's, or that of a user's table."""
    texts = tuple(filter(None, [dataset.text_field, dataset.text_pair_field]))
    return TASKS.get(dataset.name) or Task(texts, dataset.label_field)


def find_file(task: Task, root: Path, split: Split, name: str | None, needed: bool) -> Path | None:
    """The file `name`, or the split's usual one. `root` may also be that file itself."""
    if not root.exists():
        raise InputError(f"{root} does not exist")
    if not root.is_dir():
        return root if needed else None
    name = name or {"train": "train", "eval": task.dev}.get(split, task.dev.replace("dev", "test"))
    files = {plain_name(path): path for path in sorted(root.iterdir())}
    found = files.get(name.lower().removesuffix(".tsv") + ".tsv")
    if found is None and needed:
        others = [file.removesuffix(".tsv") for file in files if file.endswith(".tsv")]
        hint = f"; dataset.split may be {either(others)}" if others else ""
        raise InputError(f"{root} holds no {name}.tsv{hint}")
    return found
