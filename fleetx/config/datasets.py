"""Completes the `Data` section, in which Eval and Test take their unset keys from Train."""

from fractions import Fraction
from os.path import realpath
from pathlib import Path
from typing import get_args

from fleetx.config.data_section import DatasetConfig, OwnFiles, SourceConfig
from fleetx.config.fields import ConfigError
from fleetx.config.schema import Config

_OF_THE_INPUT = {"input_dir", "split", "text_field", "dtype", "include", "encoding", "delimiter"}
_OF_THE_TASK = {
    *("text_field", "text_pair_field", "label_field", "prompt_field", "response_field", "pack")
}


def is_glue(dataset: DatasetConfig) -> bool:
    return dataset.name not in get_args(OwnFiles)


def resolve_data(config: Config) -> Config:
    train = _with_main_names("Data.Train.dataset", config.data.train.dataset)
    _check("Data.Train.dataset", train)
    if train.hold_out and config.model.is_built_in and not train.is_packed:
        raise ConfigError("Data.Train.dataset.hold_out", "is for finetuning sets; set split")
    datasets = {"Data.Train.dataset": train}
    for name, section in (("Eval", config.data.eval), ("Test", config.data.test)):
        if section is not None:
            key = f"Data.{name}.dataset"
            given = _with_main_names(key, section.dataset)
            datasets[key] = dataset = _inheriting(key, given, train)
            _check(key, dataset)
            _refuse_another_division(key, dataset, train)
            if config.model.is_built_in and not given.input_dir:
                _refuse_training_file(key, dataset)
    return config.updated(datasets)


def _with_main_names(key: str, dataset: DatasetConfig) -> DatasetConfig:
    if dataset.root:
        if dataset.input_dir:
            raise ConfigError(f"{key}.root", "is another name for input_dir; set only one")
        dataset = dataset.replace(input_dir=[SourceConfig(path=dataset.root)], root=None)
    if dataset.max_length:
        if dataset.max_seq_len not in (None, dataset.max_length):
            raise ConfigError(f"{key}.max_length", "is another name for max_seq_len; set only one")
        dataset = dataset.replace(max_seq_len=dataset.max_length, max_length=None)
    return dataset


def _inheriting(key: str, dataset: DatasetConfig, train: DatasetConfig) -> DatasetConfig:
    if "name" in dataset.model_fields_set and dataset.name != train.name:
        raise ConfigError(f"{key}.name", f"is {dataset.name}, but Data.Train has {train.name}")
    inherited = set(_OF_THE_TASK) if train.is_packed else {"mask_documents"}
    if not dataset.input_dir or _places(dataset) == _places(train):
        inherited |= _OF_THE_INPUT - (set() if train.split_weights else {"split"})
    return dataset.replace(
        name=train.name,
        max_seq_len=dataset.max_seq_len or train.max_seq_len,
        **{name: getattr(train, name) for name in inherited - dataset.model_fields_set},
    )


def _places(dataset: DatasetConfig) -> list[str]:
    """Equal however a path is spelt."""
    return [realpath(path) for path in dataset.paths]


def _refuse_another_division(key: str, dataset: DatasetConfig, train: DatasetConfig) -> None:
    """The parts of one input are apart only if all sections divide it alike."""
    is_trained_on = not dataset.input_dir or set(_places(dataset)).intersection(_places(train))
    if is_trained_on and dataset.split_weights and _shares(dataset) != _shares(train):
        done = "divides the same input otherwise" if train.split_weights else "takes all its input"
        raise ConfigError(
            f"{key}.split",
            f"would score what is trained on, since Data.Train {done}; set the weights in "
            "Data.Train.dataset.split alone, and the other sections take their parts of it",
        )


def _shares(dataset: DatasetConfig) -> list[Fraction]:
    weights = [Fraction(str(weight)) for weight in dataset.split_weights or []]
    return [weight / sum(weights) for weight in weights]


def _refuse_training_file(key: str, dataset: DatasetConfig) -> None:
    """For a section that has only inherited its input. A folder may hold files for it."""
    if not dataset.split_weights and (file := next(filter(Path.is_file, dataset.paths), None)):
        raise ConfigError(
            f"{key}.input_dir",
            f"is unset, so it would score the training file {file}; name other files there, or "
            "set a part aside with Data.Train.dataset.split",
        )


def _check(key: str, dataset: DatasetConfig) -> None:
    split, sources = dataset.split, dataset.input_dir or []
    if is_glue(dataset) and dataset.split_weights:
        raise ConfigError(
            f"{key}.split", f"is {split!r}, but {dataset.name} takes a file's name, such as dev"
        )
    if split is not None and not any(split):
        raise ConfigError(f"{key}.split", "has no weight above 0")
    if dataset.is_packed and any(source.weight != 1 for source in sources):
        raise ConfigError(f"{key}.input_dir", f"has weights, but {dataset.name} blends nothing")
    if not dataset.is_packed and dataset.max_examples:
        raise ConfigError(f"{key}.max_examples", "is for finetuning sets; set Engine.max_steps")
