"""A configuration with other files to train and validate on, as `--data` would give it."""

from collections.abc import Mapping

from fleetx.config.data_section import DATASETS, DatasetConfig, RowKind, SourceConfig, SplitConfig
from fleetx.config.document import literal_override
from fleetx.config.loader import Source, load_config
from fleetx.config.objectives import DATASET
from fleetx.config.resolve import OF_THE_INPUT, resolve_data, resolve_engine
from fleetx.config.schema import Config


def with_inputs(config: Config | Source, paths: Mapping[str, str]) -> Config:
    """`paths` are by section, such as Train."""
    keys = {f"Data.{name}.dataset.input_dir": path for name, path in paths.items()}
    if not isinstance(config, Config):
        return load_config(config, [literal_override(*item) for item in keys.items()])
    if not paths:
        return config
    for name, section in ("Eval", config.data.eval), ("Test", config.data.test):
        if section:
            key = f"Data.{name}.dataset"
            config = config.updated({key: _as_written(config, key, section.dataset)})
        elif name in paths:
            config = config.updated({f"Data.{name}": SplitConfig()})
    return resolve_data(config.updated({key: [SourceConfig(path=x)] for key, x in keys.items()}))


def with_kind_of_rows(config: Config, rows: RowKind) -> Config:
    """For an objective that reads several, once the files have told which."""
    config = resolve_data(config.updated({DATASET: DATASETS[rows]}))
    return config.replace(engine=resolve_engine(config))


def _as_written(config: Config, key: str, dataset: DatasetConfig) -> DatasetConfig:
    """Without what the section has inherited of Train's input."""
    train, written = config.data.train.dataset, config.origins.distances
    if dataset.input_dir != train.input_dir:
        return dataset
    unwritten = (name for name in OF_THE_INPUT if f"{key}.{name}" not in written)
    inherited = {name for name in unwritten if getattr(dataset, name) == getattr(train, name)}
    return DatasetConfig.model_validate(dataset.model_dump(exclude_unset=True, exclude=inherited))
