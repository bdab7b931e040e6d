"""Matches the objective with its rows, and checks the keys that only some objectives have."""

import importlib
import re
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from fleetx.common.errors import either, suggestion
from fleetx.common.machine import hush_paddle_import
from fleetx.config.data_section import DATASETS, RowKind
from fleetx.config.fields import ConfigError
from fleetx.config.model_section import DROPOUT_KEYS, OBJECTIVES, DpoConfig, ModelConfig
from fleetx.config.schema import Config

FINETUNE = "GPTFinetuneModule"
SKIPPED = "Compress.Quantization.skip_tensor_map"
OBJECTIVE, DATASET = "Model.objective", "Data.Train.dataset.name"


def with_rows(config: Config) -> Config:
    """The objective and the data set's name imply each other, and the later one wins."""
    model, dataset = config.model, config.data.train.dataset
    is_named = "name" in dataset.model_fields_set
    if not model.objective:
        is_table = model.module == FINETUNE and not is_named and dataset.input_dir
        return config.updated({DATASET: DATASETS["labelled"]}) if is_table else config
    if not model.is_built_in:
        raise ConfigError(OBJECTIVE, f"is for the built-in transformer; {model.module} has a step")
    is_later = not is_named or (
        config.origins.distances and DATASET not in config.origins.since(OBJECTIVE)
    )
    if model.own_objective and not is_later:
        return config  # so a run's stored configuration loads without the user's code
    rows = OBJECTIVES.get(model.objective) or rows_of(
        import_class(OBJECTIVE, model.objective, OBJECTIVES)
    )
    if is_later:
        return config if rows == dataset.rows else config.updated({DATASET: DATASETS[rows]})
    if rows != dataset.rows and OBJECTIVE not in config.origins.since(DATASET):
        return config.updated({OBJECTIVE: None})
    require_rows(config, rows)
    return config


def require_rows(config: Config, rows: RowKind) -> None:
    if (dataset := config.data.train.dataset).rows != rows:
        raise ConfigError(
            OBJECTIVE,
            f"is {config.objective}, whose rows are {rows}, but {DATASET} is "
            f"{dataset.name}; leave that name unset",
        )


def rows_of(objective: Any) -> RowKind:
    if (rows := getattr(objective, "rows", None)) not in [*DATASETS]:
        kinds = either(f'"{kind}"' for kind in DATASETS)
        raise ConfigError(
            OBJECTIVE,
            f"names {objective.__name__}, which must be a fleetx.Objective with rows = {kinds}",
        )
    return rows


def import_class(key: str, name: str, ours: Collection[str]) -> type[Any]:
    """A user's, by its import path from the working folder."""
    home, _, attribute = name.replace(":", ".").rpartition(".")
    if not home or not all(part.isidentifier() for part in home.split(".")):
        raise ConfigError(
            key,
            f"is {name}, but only {', '.join(ours)} or an import path such as "
            f"package.file.Class is supported{suggestion(name, ours)}",
        )
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    hush_paddle_import()
    try:
        found = getattr(importlib.import_module(home), attribute, None)
    except ModuleNotFoundError as error:
        raise ConfigError(key, f"is {name}, but there is no module {error.name}") from None
    if not isinstance(found, type):
        raise ConfigError(key, f"is {name}, but {home} has no class {attribute}")
    return found


def resolve_objective(config: Config) -> Config:
    model, dataset = config.model, config.data.train.dataset
    classifies = dataset.rows == "labelled"
    if classifies and model.module == "GPTModule":
        model = model.replace(module=FINETUNE)
    if model.module == "GPTModule" or (dataset.is_packed and not classifies):
        _refuse_classifier_keys(model, dataset.name)
    _check_labels(model)
    if dataset.rows == "preferences":  # dropout would differ between the two answers
        model = model.replace(**dict.fromkeys(set(DROPOUT_KEYS) - model.model_fields_set, 0.0))
    if config.objective == "dpo":
        model = model.replace(dpo=model.dpo or DpoConfig())
    elif model.dpo and not model.own_objective:
        raise ConfigError("Model.dpo", f"is for the objective dpo, but this is {config.objective}")
    if config.engine.sample_prompts and (classifies or not model.is_built_in):
        raise ConfigError("Engine.sample_prompts", "is only for the built-in language models")
    if model.lora and config.quantization:
        raise ConfigError(
            "Model.lora",
            "cannot be trained under Compress.Quantization; train it first, and then quantize "
            "with that run as Model.pretrained",
        )
    for block in config.compress.quantization.skip_tensor_map:
        if not re.fullmatch(r"block_(0|[1-9][0-9]{0,5})", block):
            raise ConfigError(f"{SKIPPED}.{block}", "should be a block's name, such as block_3")
    return config.replace(model=model)


def _refuse_classifier_keys(model: ModelConfig, dataset: str) -> None:
    for key in ("num_classes", "labels", "lead_in", "loss", "metric"):
        if getattr(model, key) is not None:
            raise ConfigError(f"Model.{key}", f"is for classifiers, but {dataset} has no labels")


def _check_labels(model: ModelConfig) -> None:
    if model.labels is None:
        return
    if not 1 < len({label.strip().casefold() for label in model.labels}) == len(model.labels):
        raise ConfigError("Model.labels", "should be two or more different names")
    if model.num_classes not in (None, len(model.labels)):
        raise ConfigError(
            "Model.num_classes", f"is {model.num_classes}, but there are {len(model.labels)} labels"
        )
