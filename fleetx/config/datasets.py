"""Completes the `Data` section, in which Eval and Test take their unset keys from Train."""

from typing import get_args

from fleetx.config.data_section import DatasetConfig, OwnFiles, SourceConfig
from fleetx.config.fields import ConfigError
from fleetx.config.finetuning import FINETUNE
from fleetx.config.schema import Config

_OF_THE_INPUT = {"input_dir", "split", "text_field", "dtype", "include", "encoding", "delimiter"}
_OF_THE_TASK = {
    *("text_field", "text_pair_field", "label_field", "prompt_field", "response_field", "pack")
}


def is_glue(dataset: DatasetConfig) -> bool:
    return dataset.name not in get_args(OwnFiles)


def resolve_data(config: Config) -> Config:
    train = _with_main_names("Data.Train.dataset", config.data.train.dataset)
    if config.model.module == FINETUNE and "name" not in train.model_fields_set and train.input_dir:
        train = train.replace(name="TableDataset")
    datasets = {"Data.Train.dataset": train}
    for name, section in (("Eval", config.data.eval), ("Test", config.data.test)):
        if section is not None:
            key = f"Data.{name}.dataset"
            datasets[key] = _inheriting(key, _with_main_names(key, section.dataset), train)
    for key, dataset in datasets.items():
        _check(key, dataset)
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
    inherited = {"mask_documents"} if train.name == "GPTDataset" else set(_OF_THE_TASK)
    if dataset.input_dir in (None, train.input_dir):
        inherited |= _OF_THE_INPUT - ({"split"} if is_glue(train) else set())
    return dataset.replace(
        name=train.name,
        max_seq_len=dataset.max_seq_len or train.max_seq_len,
        **{name: getattr(train, name) for name in inherited - dataset.model_fields_set},
    )


def _check(key: str, dataset: DatasetConfig) -> None:
    split, sources = dataset.split, dataset.input_dir or []
    if split is not None and is_glue(dataset) != isinstance(split, str):
        wanted = "a file's name, such as dev" if is_glue(dataset) else "three weights"
        raise ConfigError(f"{key}.split", f"is {split!r}, but {dataset.name} takes {wanted}")
    if split is not None and not any(split):
        raise ConfigError(f"{key}.split", "has no weight above 0")
    if dataset.name != "GPTDataset" and any(source.weight != 1 for source in sources):
        raise ConfigError(f"{key}.input_dir", f"has weights, but {dataset.name} blends nothing")
    if dataset.name == "GPTDataset" and dataset.max_examples:
        raise ConfigError(f"{key}.max_examples", "is for finetuning sets; set Engine.max_steps")
