"""For `verify`: synthetic data of the kind that a configuration names, which may be elsewhere."""

import csv
import json
import random
from pathlib import Path

from fleetx.config import Config
from fleetx.config.data_section import SourceConfig
from fleetx.config.model_section import MetricConfig, ModelConfig
from fleetx.data.finetuning import glue
from fleetx.data.finetuning.metrics import asks_for_regression

_WORDS = ("a", "to", "the", "red", "fish", "swims", "é", "42")
_ROWS = 400


def with_synthetic_data(config: Config, folder: Path) -> Config:
    """Writes the files into `folder`. Its samples are as long as the model allows."""
    dataset, chance = config.data.train.dataset, random.Random(0)
    task = glue.task_of(dataset)

    def text(most_words: int) -> str:
        return " ".join(chance.choices(_WORDS, k=chance.randint(1, most_words)))

    def reading(sources: list[SourceConfig]) -> Config:
        split = None if task.is_glue else [8.0, 1.0, 1.0]
        unset = dict.fromkeys(["max_examples", "dtype", "max_seq_len"])
        train = dataset.replace(input_dir=sources, split=split, **unset)
        return config.updated({"Data.Train.dataset": train, "Data.Eval": None, "Data.Test": None})

    folder.mkdir()
    if dataset.rows == "labelled":
        labels = _labels(config.model, task)
        rows = [[*(text(3) for _ in task.texts), chance.choice(labels)] for _ in range(_ROWS)]
        for name in ("train", task.dev) if task.is_glue else ("train",):
            with (folder / f"{name}.tsv").open("w", encoding="utf-8", newline="") as file:
                csv.writer(file, delimiter="\t").writerows([[*task.texts, task.label], *rows])
        return reading([SourceConfig(path=str(folder))])
    fields = {dataset.text_field: 20}
    if dataset.rows == "chats":
        fields = {dataset.prompt_field: 1, dataset.response_field: 2}
    if dataset.rows == "preferences":
        fields = {dataset.prompt_field: 1, "chosen": 2, "rejected": 2}
    weights = [source.weight for source in dataset.input_dir or []][:2] or [1.0]
    sources = []
    for number, weight in enumerate(weights):
        records = ({field: text(words) for field, words in fields.items()} for _ in range(_ROWS))
        path = folder / f"{number}.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        sources.append(SourceConfig(path=str(path), weight=weight))
    return reading(sources)


def _labels(model: ModelConfig, task: glue.Task) -> list[str]:
    metrics = {choice.name for choice in vars(model.metric or MetricConfig()).values()}
    regresses = asks_for_regression(model) or "PearsonAndSpearman" in metrics
    if not task.labels or (regresses and not task.is_glue):
        return ["0.5", "1.25", "3.0"]
    if model.labels or task.is_glue:
        return list(model.labels or task.labels)
    return [str(number) for number in range(model.num_classes or 2)]
