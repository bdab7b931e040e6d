"""Checks the keys against each other, and returns a copy with the values that follow from them."""

from collections.abc import Mapping
from importlib.util import find_spec
from os.path import realpath
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from fleetx.common.console import log
from fleetx.common.errors import InputError, suggestion
from fleetx.config.data_section import DataConfig, DatasetConfig, GlueName
from fleetx.config.fields import ConfigError, Origins
from fleetx.config.generation_section import GenerationConfig
from fleetx.config.layouts import check_layout
from fleetx.config.objectives import (
    FINETUNE,
    require_rollouts,
    require_teacher,
    resolve_objective,
    with_rows,
)
from fleetx.config.optimizer_section import ScheduleConfig, ScheduleName
from fleetx.config.paddlefleetx import translated
from fleetx.config.parallel import KEYS, Degrees, resolve_batches
from fleetx.config.schema import Config, EngineConfig
from fleetx.config.transformer import check_transformer, describes_transformer

COSINE: ScheduleName = "CosineAnnealingWithWarmupDecay"
LINEAR: ScheduleName = "LinearDecayWithWarmup"
CONSTANT: ScheduleName = "Constant"
STABLE: ScheduleName = "WarmupStableDecay"
SCHEDULE_KEYS: dict[ScheduleName, tuple[str, ...]] = {
    COSINE: ("max_lr", "min_lr", "warmup_rate", "decay_steps"),
    CONSTANT: ("learning_rate",),
    LINEAR: ("learning_rate", "warmup"),
    STABLE: ("learning_rate", "warmup", "decay", "min_lr"),
}
_DEFAULT_PEAK = 3e-4
_TRACKERS = {"tensorboard": "tensorboardX", "wandb": "wandb", "swanlab": "swanlab"}
_COMMANDS = {"GPTGenerationModule": "generate", "GPTEvalModule": "eval"}
OF_THE_INPUT = {"input_dir", "split", "text_field", "dtype", "include", "encoding", "delimiter"}
_COLUMNS = {"text_field", "prompt_field", "response_field"}
_OF_THE_TASK = {*_COLUMNS, "text_pair_field", "label_field", "pack"}
_OPTIONS_ELSEWHERE = {  # the names of OpenAI and transformers
    **dict.fromkeys(["max_tokens", "max_completion_tokens"], "max_dec_len"),
    **dict.fromkeys(["max_new_tokens", "max_length"], "max_dec_len"),
    **dict.fromkeys(["response_format", "schema"], "json_schema"),
    "do_sample": "decode_strategy",
    "n": "num_return_sequences",
}


def resolve(config: Config, ranks: int) -> Config:
    config = resolve_objective(resolve_data(with_rows(config)))
    engine = resolve_engine(config)
    endless = engine.run_mode == "step" and engine.max_steps == -1
    config = config.updated(
        {
            "Engine": engine,
            "Generation": _resolve_generation(config.generation),
            "Optimizer.lr": _resolve_schedule(config.optimizer.lr, config.origins, endless),
        }
    )
    if config.optimizer.momentum and config.optimizer.name not in ("SGD", "Muon"):
        raise ConfigError(
            "Optimizer.momentum", f"is for SGD and Muon; {config.optimizer.name} has beta1"
        )
    if config.optimizer.name == "Muon" and config.distributed.sharding.sharding_offload:
        raise ConfigError(
            "Optimizer.name",
            "is Muon, whose update needs a GPU's matmuls; use AdamW, or set "
            "Distributed.sharding.sharding_offload to false",
        )
    if config.model.options and config.model.is_built_in and not config.model.own_objective:
        raise ConfigError(
            "Model.options", f"is for your own module or objective; {config.objective} has none"
        )
    start, stop = config.profiler.scheduler
    if start >= stop:
        raise ConfigError("Profiler.scheduler", f"is [{start}, {stop}], which holds no step")
    dp = config.distributed.dp_degree or max(1, ranks // Degrees.of(config).ranks)  # what is left
    config = resolve_batches(config.updated({KEYS["dp"]: dp}))
    if describes_transformer(config):
        check_transformer(config, ranks)
    else:
        check_layout(config, ranks, None)
    return config


def require_training(config: Config) -> None:
    if command := _COMMANDS.get(config.model.module):
        raise ConfigError(
            "Model.module", f"is {config.model.module}, which does not train; use fleetx {command}"
        )
    for extra, package in _TRACKERS.items():
        if getattr(config.engine, extra).enable and not find_spec(package):
            raise ConfigError(f"Engine.{extra}.enable", f'takes `pip install ".[{extra}]"`')
    model = config.model
    is_described = model.model_fields_set & {"architecture", "hidden_size", "num_layers"}
    finetunes = model.objective and config.data.train.dataset.is_packed and not is_described
    if not model.pretrained and (model.lora or finetunes):
        raise InputError(
            f"{'Model.lora' if model.lora else config.objective} needs weights to adapt; name "
            "them with --model NAME_OR_PATH, or in Model.pretrained"
        )
    if model.module == FINETUNE and config.objective == "pretrain":
        raise ConfigError(
            "Model.module",
            f"is {FINETUNE}, which needs sft, dpo, grpo, distill or classify in Model.objective; "
            "GPTModule trains on plain text",
        )
    if config.objective == "grpo":
        require_rollouts(config)
    if config.objective == "distill":
        require_teacher(config)


def for_inference(config: Config) -> Config:
    """A copy without what only training uses. ZeRO ranks become data-parallel ones."""
    degrees = Degrees.of(config)
    for name in ("pp", "sep"):
        if name in degrees.above_one():
            raise ConfigError(
                KEYS[name],
                "is above 1, but evaluation and generation run data- and tensor-parallel only; "
                f"pass -o {KEYS[name]}=1",
            )
    # Rows of prompts are read with the run's own column names.
    columns = config.data.train.dataset.model_dump(include=_COLUMNS)
    return config.updated(
        {
            KEYS["dp"]: degrees.data_ranks,
            KEYS["sharding"]: 1,
            "Data": DataConfig.model_validate({"Train": {"dataset": columns}}),
            "Model.sequence_parallel": False,
            "Model.no_recompute_layers": [],
        }
    )


def warn_of_weight_type(config: Config, work: str) -> None:
    if (weight_type := config.generation.weight_type) not in (None, "float32"):
        log.warning(f"Generation.weight_type is {weight_type}, which has no effect on {work}")


def with_options(config: GenerationConfig, options: Mapping[str, Any]) -> GenerationConfig:
    """Options that only sampling or only beam search has also choose that strategy."""
    known = GenerationConfig.model_fields
    options = translated({"Generation": dict(options)})["Generation"]
    if unknown := [name for name in options if name not in known]:
        hint = (
            suggestion(_OPTIONS_ELSEWHERE.get(unknown[0], unknown[0]), known)
            or f"; the options are {', '.join(known)}"
        )
        raise InputError(f"there is no option {unknown[0]}{hint}")
    keys = config.model_dump(exclude_unset=True)
    if not {"temperature", "top_k", "top_p", "min_p", "num_beams"}.isdisjoint(options):
        keys |= {"decode_strategy": None, "num_beams": None}
    try:
        return _resolve_generation(GenerationConfig.model_validate(keys | dict(options)))
    except ValidationError as error:
        fault = error.errors()[0]
    name, cause = fault["loc"][0], fault["msg"]
    if name == "logit_bias" and fault["loc"][-1] == "[key]":
        cause = f"its keys are the ids of tokens, and {fault['input']!r:.200} is none"
    raise InputError(f"the option {name}: {cause}")


def resolve_engine(config: Config) -> EngineConfig:
    engine, finetunes = config.engine, config.data.train.dataset.is_packed
    if None not in (engine.router_aux_loss_coef, engine.balance_loss_weight):
        raise ConfigError(
            "Engine.router_aux_loss_coef",
            "and Engine.balance_loss_weight set the same weight; unset one",
        )
    counts_epochs = finetunes or config.objective == "distill"
    counts_epochs |= "num_train_epochs" in engine.model_fields_set
    mode = engine.run_mode or (
        "epoch" if counts_epochs and engine.max_steps in (None, -1) else "step"
    )
    max_steps, eval_freq = (-1, 1) if mode == "epoch" else (1000, 500)
    if finetunes:  # a metric of part of a set would pass for the whole set's
        engine = engine.replace(
            eval_iters=-1 if engine.eval_iters else 0, test_iters=-1 if engine.test_iters else 0
        )
    return engine.replace(
        run_mode=mode,
        max_steps=max_steps if engine.max_steps is None else engine.max_steps,
        eval_freq=eval_freq if engine.eval_freq is None else engine.eval_freq,
    )


def _resolve_generation(config: GenerationConfig) -> GenerationConfig:
    beams, returned = config.num_beams, config.num_return_sequences
    strategy = config.decode_strategy or ("beam_search" if (beams or 1) > 1 else "sampling")
    if strategy == "beam_search":
        beams = beams or max(4, returned)
    most = {"greedy_search": 1, "beam_search": beams}.get(strategy)
    if most and returned > most:
        raise ConfigError(
            "Generation.num_return_sequences",
            f"is {returned}, but this {strategy} finds only {most}; sample, or search with more "
            "beams",
        )
    if config.min_dec_len and config.json_schema:
        complaint = "cannot hold with a json_schema, whose answer ends when it is complete"
        raise ConfigError("Generation.min_dec_len", complaint)
    if config.min_dec_len > config.max_dec_len:
        if "max_dec_len" in config.model_fields_set:
            complaint = f"is {config.min_dec_len}, above max_dec_len {config.max_dec_len}"
            raise ConfigError("Generation.min_dec_len", complaint)
        config = config.replace(max_dec_len=config.min_dec_len)
    return config.replace(decode_strategy=strategy, num_beams=beams)


def _resolve_schedule(lr: ScheduleConfig, origins: Origins, endless: bool) -> ScheduleConfig:
    every_key = {key for keys in SCHEDULE_KEYS.values() for key in keys}
    given = every_key & lr.model_fields_set
    fitting = (name for name, keys in SCHEDULE_KEYS.items() if given <= set(keys))
    name = lr.name or next(fitting, COSINE)
    own = SCHEDULE_KEYS[name]
    # Naming another schedule drops the old one's keys, but setting one after that is a mistake.
    for key in (f"Optimizer.lr.{stray}" for stray in sorted(given - set(own))):
        if key in origins.distances and "Optimizer.lr.name" not in origins.since(key):
            raise ConfigError(key, f"is not a key of {name}, which has {', '.join(own)}")
    peak = lr.max_lr if name == COSINE else lr.learning_rate
    if peak is None:  # a schedule that replaces another keeps its peak
        peak = lr.max_lr or lr.learning_rate or _DEFAULT_PEAK
    defaults = {"max_lr": peak, "min_lr": peak / 10, "warmup_rate": 0.01}
    defaults |= {"learning_rate": peak, "warmup": 0.0, "decay": 0.2}
    defaults |= {"min_lr": 0.0} if name == STABLE else {}
    known = defaults | lr.model_dump(exclude_none=True)
    values = {key: known.get(key) if key in own else None for key in every_key}
    lr = lr.replace(name=name, **values)
    if lr.min_lr is not None and lr.min_lr > peak:
        raise ConfigError("Optimizer.lr.min_lr", f"is {lr.min_lr:g}, above {own[0]} {peak:g}")
    if endless and name == STABLE and 0 < (lr.warmup or 0) < 1:
        raise ConfigError("Optimizer.lr.warmup", "is a share of a run without an end; give steps")
    if endless and name in (COSINE, LINEAR) and lr.decay_steps is None:
        raise ConfigError(
            "Engine.max_steps",
            f"is -1, so {name} has no last step to decay to; set a limit, the cosine's "
            "decay_steps, or the Constant or WarmupStableDecay schedule",
        )
    return lr


def resolve_data(config: Config) -> Config:
    """Eval and Test take their unset keys from Train."""
    if config.rows_follow_data:
        return config  # until `with_kind_of_rows` has been told
    train = config.data.train.dataset
    _check_dataset("Data.Train.dataset", train)
    if train.hold_out and config.objective == "distill" and not train.is_packed:
        parts = None if config.data.eval else [1 - train.hold_out, train.hold_out, 0.0]
        train = train.replace(hold_out=0.0, split=train.split or parts)
    if train.hold_out and config.model.is_built_in and not train.is_packed:
        raise ConfigError("Data.Train.dataset.hold_out", "is for finetuning sets; set split")
    datasets = {"Data.Train.dataset": train}
    for name, section in (("Eval", config.data.eval), ("Test", config.data.test)):
        if section is not None:
            key = f"Data.{name}.dataset"
            datasets[key] = dataset = _inheriting(key, section.dataset, train)
            _check_dataset(key, dataset)
            _refuse_another_division(key, dataset, train)
            if config.model.is_built_in and not section.dataset.input_dir:
                _refuse_training_file(key, dataset)
    return config.updated(datasets)


def _inheriting(key: str, dataset: DatasetConfig, train: DatasetConfig) -> DatasetConfig:
    if "name" in dataset.model_fields_set and dataset.name != train.name:
        raise ConfigError(f"{key}.name", f"is {dataset.name}, but Data.Train has {train.name}")
    inherited = set(_OF_THE_TASK) if train.is_packed else {"mask_documents"}
    if not dataset.input_dir or _places(dataset) == _places(train):
        inherited |= OF_THE_INPUT - (set() if train.split_weights else {"split"})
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
    if is_trained_on and dataset.split_weights and dataset.shares != train.shares:
        done = "divides the same input otherwise" if train.split_weights else "takes all its input"
        raise ConfigError(
            f"{key}.split",
            f"would score what is trained on, since Data.Train {done}; set the weights in "
            "Data.Train.dataset.split alone, and the other sections take their parts of it",
        )


def _refuse_training_file(key: str, dataset: DatasetConfig) -> None:
    """For a section that has only inherited its input. A folder may hold files for it."""
    if not dataset.split_weights and (file := next(filter(Path.is_file, dataset.paths), None)):
        raise ConfigError(
            f"{key}.input_dir",
            f"is unset, so it would score the training file {file}; name other files there, or "
            "set a part aside with Data.Train.dataset.split",
        )


def _check_dataset(key: str, dataset: DatasetConfig) -> None:
    split, sources = dataset.split, dataset.input_dir or []
    if dataset.name in get_args(GlueName) and dataset.split_weights:
        raise ConfigError(
            f"{key}.split", f"is {split!r}, but {dataset.name} takes a file's name, such as dev"
        )
    if split is not None and not any(split):
        raise ConfigError(f"{key}.split", "has no weight above 0")
    if dataset.name in get_args(GlueName) and any(source.weight != 1 for source in sources):
        raise ConfigError(f"{key}.input_dir", f"has weights, but {dataset.name} blends nothing")
    if not dataset.is_packed and dataset.max_examples:
        raise ConfigError(f"{key}.max_examples", "is for finetuning sets; set Engine.max_steps")
