"""Matches the objective with its rows, and checks the keys that only some objectives have."""

import importlib
import re
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any, get_args

from fleetx.common.errors import InputError, either, suggestion
from fleetx.common.machine import hush_paddle_import
from fleetx.config.data_section import DATASETS, WITH_PROMPTS, RowKind
from fleetx.config.fields import ConfigError
from fleetx.config.model_section import DROPOUT_KEYS, ModelConfig
from fleetx.config.objective_sections import (
    DISTILLED,
    EXACT_MATCH,
    OBJECTIVES,
    DistillConfig,
    DpoConfig,
    GrpoConfig,
    MetricName,
)
from fleetx.config.schema import Config

FINETUNE = "GPTFinetuneModule"
SKIPPED = "Compress.Quantization.skip_tensor_map"
OBJECTIVE, DATASET = "Model.objective", "Data.Train.dataset.name"
REWARDS, METRIC = "Model.grpo.rewards", "Model.metric.eval.name"
TEACHER, ON_POLICY = "Model.teacher.pretrained", "Model.distill.on_policy"
_SCORED_TOKENS = 512  # of an answer that is learnt or scored, unless max_dec_len is set; as in TRL


def with_rows(config: Config) -> Config:
    """The objective and the data set's name imply each other, and the later one wins."""
    model, dataset = config.model, config.data.train.dataset
    is_named = "name" in dataset.model_fields_set
    if not model.objective:
        is_table = model.module == FINETUNE and not is_named and dataset.input_dir
        return config.updated({DATASET: DATASETS["labelled"]}) if is_table else config
    if not model.is_built_in:
        raise ConfigError(OBJECTIVE, f"is for the built-in transformer; {model.module} has a step")
    may_be_text = is_named or not model.metric  # a metric scores answers
    if model.objective == "distill" and dataset.rows in DISTILLED and may_be_text:
        return config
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
    dataset = config.data.train.dataset
    if dataset.rows not in (DISTILLED if config.objective == "distill" else [rows]):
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
    if not isinstance(found := import_named(key, name, ours, "Class"), type):
        raise ConfigError(key, f"is {name}, which is not a class")
    return found


def import_named(key: str, name: str, ours: Collection[str], kind: str) -> Any:
    """A user's class or function, by its import path from the working folder."""
    home, attribute = _import_path(key, name, ours, kind)
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    hush_paddle_import()
    try:
        found = getattr(importlib.import_module(home), attribute, None)
    except ModuleNotFoundError as error:
        raise ConfigError(key, f"is {name}, but there is no module {error.name}") from None
    if not callable(found):
        raise ConfigError(key, f"is {name}, but {home} has no {kind.lower()} {attribute}")
    return found


def _import_path(key: str, name: str, ours: Collection[str], kind: str) -> tuple[str, str]:
    home, _, attribute = name.replace(":", ".").rpartition(".")
    if not home or not all(part.isidentifier() for part in home.split(".")):
        raise ConfigError(
            key,
            f"is {name}, but only {', '.join(ours)} or an import path such as "
            f"package.file.{kind} is supported{suggestion(name, ours)}",
        )
    return home, attribute


def resolve_objective(config: Config) -> Config:
    model, dataset = config.model, config.data.train.dataset
    classifies = dataset.rows == "labelled"
    if classifies and model.module == "GPTModule":
        model = model.replace(module=FINETUNE)
    if model.module == "GPTModule" or (dataset.is_packed and not classifies):
        _refuse_classifier_keys(model, dataset.name)
    _check_metric(config)
    _check_labels(model)
    # Dropout would differ between a pair's answers, and between the sampler and the trainer.
    if dataset.rows in ("preferences", "prompts"):
        model = model.replace(**dict.fromkeys(set(DROPOUT_KEYS) - model.model_fields_set, 0.0))
    for name, section in (("dpo", DpoConfig), ("grpo", GrpoConfig), ("distill", DistillConfig)):
        if config.objective == name:
            model = model.replace(**{name: getattr(model, name) or section()})
        elif getattr(model, name) and not model.own_objective:
            complaint = f"is for the objective {name}, but this is {config.objective}"
            raise ConfigError(f"Model.{name}", complaint)
    if model.teacher and not (model.own_objective or config.objective == "distill"):
        complaint = f"is for the objective distill, but this is {config.objective}"
        raise ConfigError("Model.teacher", complaint)
    for reward in set(model.grpo.rewards if model.grpo else ()) - {EXACT_MATCH}:
        _import_path(REWARDS, reward, [EXACT_MATCH], "function")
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


def with_answer_length(config: Config) -> Config:
    """For a run that generates answers. `generate` has defaults of its own."""
    model, generation = config.model, config.generation
    generates = model.grpo or model.answer_metric or (model.distill and model.distill.on_policy)
    if not generates or "max_dec_len" in generation.model_fields_set:
        return config
    return config.updated({"Generation.max_dec_len": _SCORED_TOKENS})


def require_rollouts(config: Config) -> None:
    """For a run that trains by GRPO."""
    generation, grpo = config.generation, config.model.grpo
    assert grpo
    if generation.decode_strategy != "sampling":
        complaint = f"is {generation.decode_strategy}, but GRPO learns from samples; unset it"
        raise ConfigError("Generation.decode_strategy", complaint)
    for name, value in (("temperature", 0), ("top_k", 1), ("min_p", 1)):
        if getattr(generation, name) == value:
            complaint = f"is {value}, so a group's completions would be equal, and teach nothing"
            raise ConfigError(f"Generation.{name}", complaint)
    for name in ("json_schema", "logit_bias", "presence_penalty", "frequency_penalty"):
        if getattr(generation, name):
            complaint = "would draw GRPO's samples from another distribution than it trains"
            raise ConfigError(f"Generation.{name}", f"{complaint}; unset it, and use a reward")
    if generation.num_return_sequences not in (1, grpo.num_generations):
        complaint = "does not set the size of a group; use Model.grpo.num_generations"
        raise ConfigError("Generation.num_return_sequences", complaint)
    if grpo.beta and not config.model.pretrained:
        complaint = "keeps the model near its pretrained weights, but Model.pretrained is unset"
        raise ConfigError("Model.grpo.beta", complaint)


def require_teacher(config: Config) -> None:
    """For a run that distils."""
    model, dataset = config.model, config.data.train.dataset
    assert model.distill
    if not (model.teacher and model.teacher.pretrained):
        raise InputError(f"distill needs a teacher; name it with --teacher MODEL, or in {TEACHER}")
    share = model.distill.on_policy
    if share and dataset.rows == "text":
        complaint = f"is {share:g}, but plain text has no prompts for the student to answer"
        raise ConfigError(ON_POLICY, complaint)
    if share < 1 and dataset.rows == "prompts":
        raise ConfigError(
            ON_POLICY,
            f"is {share:g}, but the rows have only prompts; set it to 1, or name the field of the "
            "answers in Data.Train.dataset.response_field",
        )
    if share == 1 and model.distill.label_weight:
        complaint = f"weighs the given answers, but with {ON_POLICY} at 1 none is used"
        raise ConfigError("Model.distill.label_weight", complaint)
    if share and config.generation.num_return_sequences > 1:
        raise ConfigError("Generation.num_return_sequences", "must be 1 in distillation")


def _check_metric(config: Config) -> None:
    model, dataset = config.model, config.data.train.dataset
    if not (model.metric and model.is_built_in):
        return
    for_classes = get_args(MetricName)
    for split, choice in vars(model.metric).items():
        key, name = f"Model.metric.{split}.name", choice.name
        if name is None:
            continue
        if dataset.rows == "labelled":
            if name not in for_classes:
                hint = suggestion(name, for_classes)
                raise ConfigError(key, f"is {name}, but should be {either(for_classes)}{hint}")
        elif name in for_classes or split == "train":
            raise ConfigError(
                key,
                f"is for classifiers here, but {dataset.name} has no labels; to score generated "
                f"answers, set {METRIC} to ExactMatch or a reward function",
            )
        elif dataset.rows not in WITH_PROMPTS:
            raise ConfigError(key, f"scores answers, but {dataset.name} has no prompts")
        elif model.answer_metric != EXACT_MATCH:
            _import_path(key, name, ["ExactMatch"], "function")


def _refuse_classifier_keys(model: ModelConfig, dataset: str) -> None:
    for key in ("num_classes", "labels", "lead_in", "loss"):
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
