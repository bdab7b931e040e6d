"""`eval --data`: what kind of rows a file holds, and the configuration that scores all of them."""

from collections.abc import Collection
from pathlib import Path
from shlex import quote

from fleetx.checkpoint.lookup import PRETRAINED, find_weights, is_named_alone, stored_config
from fleetx.checkpoint.source import Pretrained
from fleetx.common.console import log
from fleetx.common.errors import InputError, either
from fleetx.common.urls import hidden
from fleetx.config import Config
from fleetx.config.data_section import (
    DATASETS,
    WITH_PROMPTS,
    DatasetConfig,
    RowKind,
    SourceConfig,
    Split,
    SplitConfig,
)
from fleetx.config.objective_sections import (
    EXACT_MATCH,
    OBJECTIVES,
    DpoConfig,
    GrpoConfig,
    MetricConfig,
)
from fleetx.config.objectives import METRIC, REWARDS
from fleetx.data.kinds import kinds_of_first_row, telling_file
from fleetx.data.readers.finding import Found, find_files, listing_of
from fleetx.data.readers.formats import DOCUMENT_SUFFIXES, RECORD_SUFFIXES, Reading
from fleetx.distributed.control.plane import ControlPlane
from fleetx.models.base_model import open_named

_OBJECTIVE_OF = {rows: name for name, rows in reversed(OBJECTIVES.items())}
_OF_ANSWERS = (
    *("max_dec_len", "min_dec_len", "stop", "json_schema", "logit_bias"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


def with_data(config: Config, data: str, split: Split = "eval") -> Config:
    """`data` becomes the validation split, or if it is plain text `Offline_Eval.eval_path`.

    Of a folder whose names divide it into splits, it takes the files of `split`.
    """
    if not data:
        raise InputError("--data is empty; name a file, a folder or a pattern")
    data = hidden(data)
    model, train, section = config.model, config.data.train.dataset, config.data.section("eval")
    whole = section.dataset.replace(split=None, max_examples=None, pack=False)
    config = config.updated({"Offline_Eval.eval_path": None, "Data.Test": None})
    if not model.is_built_in:
        return _with_split(config, section, whole, [data])

    reading = Reading.of(whole)
    files = files_to_score(data, DOCUMENT_SUFFIXES, reading, split).files
    stored = _open_weights(config)
    rows = _kind_of_rows(config, files, whole, is_classifier=bool(stored.classes))
    if rows == "text" and not (model.own_objective and train.rows == rows):
        trained = whole.max_seq_len if train.rows == rows else None  # later positions are untrained
        length = config.offline_eval.max_seq_len or trained
        if config.origins.is_override(METRIC):
            raise InputError(f"{METRIC} scores answers, but {data} has texts and no prompts")
        return config.updated({"Offline_Eval.eval_path": data, "Offline_Eval.max_seq_len": length})
    if rows == "labelled" and not stored.classes:
        raise InputError(
            f"{data} has labels, but {stored.weights.location} has no classifier's head; train one "
            "with `fleetx train -c classify`, or pass -o Model.objective=pretrain for the texts' "
            "perplexity"
        )
    if rows != train.rows:
        whole = whole.replace(name=DATASETS[rows])
        keys = {"Model.objective": None, "Data.Train.dataset": whole.replace(input_dir=None)}
        config = config.updated(keys)
    if rows == "preferences":
        config = config.updated({"Model.dpo": model.dpo or DpoConfig()})
    if not config.model.own_objective:
        grpo = (model.grpo or GrpoConfig()) if rows == "prompts" else None
        config = config.updated({"Model.grpo": grpo})
    if rows in WITH_PROMPTS:  # the default for training would cut long ones
        whole = whole.replace(max_seq_len=whole.max_seq_len or stored.spec.context_length)
    suffixes = DOCUMENT_SUFFIXES if rows == "text" else RECORD_SUFFIXES
    found = files_to_score(data, suffixes, reading, split)
    found.warn()
    if found.files != [Path(data)]:
        log.info(f"scoring {data}: {found.describe()}")
    return _with_split(config, section, whole, [*map(str, found.files)])


def with_scoring_of_run(config: Config) -> Config:
    """A run that is named alone answers as in its validation.

    Its reward functions are the user's code, and so are imported only if the user names them.
    """
    run = stored_config(config.model.pretrained or "") if is_named_alone(config) else None
    if not (run and (run.model.grpo or run.model.answer_metric)):
        return config
    if config.data.train.dataset.rows not in WITH_PROMPTS:
        return config
    written, left_out = config.origins.since(None), []
    keys = {f"Generation.{name}": getattr(run.generation, name) for name in _OF_ANSWERS}
    if run.model.answer_metric == EXACT_MATCH:
        keys["Model.metric"] = MetricConfig.model_validate({"eval": {"name": "ExactMatch"}})
    elif run.model.answer_metric and METRIC not in written:
        left_out.append(f"{METRIC}={run.model.answer_metric}")
    if (theirs := run.model.grpo) and (own := config.model.grpo):
        if own.rewards == theirs.rewards:
            keys["Model.grpo.reward_weights"] = theirs.reward_weights
        elif REWARDS not in written:
            left_out.append(quote(f"{REWARDS}=[{','.join(theirs.rewards)}]"))
    if left_out:
        log.warning(f"to score with the run's own functions, pass -o {' '.join(left_out)}")
    if METRIC in written:
        keys.pop("Model.metric", None)
    return config.updated({key: value for key, value in keys.items() if key not in written})


def files_to_score(
    data: str, suffixes: Collection[str], reading: Reading, split: Split = "eval"
) -> Found:
    """Of a folder whose names divide it into splits, by default the held-out ones."""
    is_whole = listing_of(data).kind in ("folder", "data set")
    return find_files(data, suffixes, reading, split if is_whole else None)


def _with_split(
    config: Config, section: SplitConfig, dataset: DatasetConfig, paths: list[str]
) -> Config:
    dataset = dataset.replace(input_dir=[SourceConfig(path=path) for path in paths])
    return config.updated({"Data.Eval": section.replace(dataset=dataset)})


def _open_weights(config: Config) -> Pretrained:
    """Each rank does so alone, since the kind of rows decides the layout that they then join."""
    key, location = find_weights(config, control := ControlPlane())
    revision = config.model.revision if key == PRETRAINED else None
    return open_named(config.model.replace(pretrained=location, revision=revision), control, key)


def _kind_of_rows(
    config: Config, files: list[Path], dataset: DatasetConfig, is_classifier: bool
) -> RowKind:
    if config.origins.is_override("Model.objective"):
        return dataset.rows
    if is_classifier:
        return "labelled"
    if config.offline_eval.cloze_eval:
        return "text"
    file = telling_file(files)
    kinds = kinds_of_first_row(file, dataset, bool(config.model.answer_metric))
    if dataset.rows == "prompts" and "chats" in kinds:  # their answers are the references
        return "prompts"
    rows = dataset.rows if dataset.rows in kinds and dataset.rows != "text" else kinds[0]
    if rows != "labelled" and (others := [_OBJECTIVE_OF[x] for x in kinds if x != rows]):
        log.warning(
            f"{file} is scored as {rows}, but its rows also suit {either(others)}; choose with "
            f"-o Model.objective={others[0]}"
        )
    return rows
