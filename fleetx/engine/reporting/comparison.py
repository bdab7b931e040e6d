"""Several runs' results, settings and curves, and whether their figures measure the same thing."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from statistics import median
from typing import Any

from fleetx.checkpoint.manager import CheckpointManager, run_of_best
from fleetx.checkpoint.manifest import FILE_NAME
from fleetx.common.console import printable, table
from fleetx.common.errors import InputError
from fleetx.common.files import validated, write_keeping
from fleetx.config import Config
from fleetx.config.data_section import SourceConfig, Split
from fleetx.config.fields import flattened
from fleetx.config.loader import read_config
from fleetx.engine.output import CONFIG, METRICS, is_picture
from fleetx.engine.reporting.curves import History, as_png, label_plot
from fleetx.engine.reporting.records import MetricsFile, scores_of
from fleetx.engine.resume import DATA, RunState

# The results that the table shows, and the split that each is from.
_RESULTS: dict[str, Split] = {
    "initial": "eval",
    "best": "eval",
    "eval": "eval",
    "test": "test",
    "train": "train",
}
_COLUMNS = 2
_TOKENIZER_FILES = ("tokenizer.json", ".model")
_TEXT = ("content", "split", "weights")  # of samples' identity; the rest is how they are read
_READING = {"max_seq_len", "shuffle", "mask_documents"}  # the same for the keys of a dataset


@dataclass(frozen=True)
class _Basis:
    """What the figures of a run's split were measured with, and on."""

    objective: object
    tokenizer: object
    counts_tokens: bool  # its loss is a mean over tokens, unlike a classifier's
    dataset: dict[str, Any]  # the keys that choose the text
    text: dict[str, Any]  # the fingerprints of the tokens, if a checkpoint has them
    part: object  # what decides which samples were scored; None if all were


class _Run(History):
    def __init__(self, path: Path) -> None:
        self.name, folder = str(path), run_of_best(path) or path
        if not (metrics := MetricsFile(folder / METRICS)).path.is_file():
            raise InputError(f"{folder} is no run's output folder: it holds no {METRICS}")
        if newest := next(CheckpointManager.of_output(folder).manifests(), None):
            checkpoint, manifest = newest
            state = validated(RunState, manifest.state, checkpoint / FILE_NAME)
            self.config = validated(Config, manifest.config, checkpoint / FILE_NAME)
            self._files = manifest.files
        else:
            state, self.config, self._files = RunState(), read_config(str(folder / CONFIG), []), {}
        super().__init__(metrics.outline(metrics.path.stat().st_size), state)
        if folder != path:
            if state.best is None:
                raise InputError(
                    f"{folder} has had no validation after a step, and so no best checkpoint"
                )
            self.records = [x for x in self.records if x["step"] <= state.best.step]

    def scores(self, result: str) -> dict[str, float]:
        records = [x for x in self.records if x["split"] == _RESULTS[result]]
        if result in ("initial", "best"):
            validation = getattr(self.state, result)
            records = [x for x in records if validation and x["step"] == validation.step]
        return scores_of(records[-1], self.state.best_metric) if records else {}

    def basis(self, split: Split, source: str = "") -> _Basis:
        model, dataset = self.config.model, self.config.data.section(split).dataset
        samples = self.state.best.data if split == "eval" and self.state.best else {}
        if split == "train":
            samples = {key.removeprefix(DATA): x for key, x in self.state.identity.items()}
        if source in dataset.source_names:
            own = (dataset.input_dir or [])[dataset.source_names.index(source)]
            dataset = dataset.replace(input_dir=[SourceConfig(path=own.path)])
            samples = samples.get("sources", {}).get(source, {})
        elif "sources" in samples:  # each has the limit for itself
            samples = samples | {"scored": max(x["scored"] for x in samples["sources"].values())}
        stored = [entry for name, entry in self._files.items() if name.endswith(_TOKENIZER_FILES)]
        return _Basis(
            self._objective(),
            stored or [model.tokenizer, model.vocab_size],
            not model.num_classes,
            dataset.model_dump(exclude=_READING),
            {key: samples.get(key) for key in _TEXT} if "content" in samples else {},
            self._part(split, samples.get("scored")),
        )

    def _objective(self) -> object:
        model = self.config.model
        if not model.is_built_in:
            return model.module  # its options may as well be the model's sizes
        has_reference = model.dpo or any(name.startswith("reference-") for name in self._files)
        keys = model.model_dump(include={"dpo", "loss", "options"})
        keys |= model.grpo.model_dump(include={"rewards", "reward_weights"}) if model.grpo else {}
        return self.config.objective, keys, model.pretrained if has_reference else None

    def _part(self, split: Split, scored: int | None) -> object:
        config, section = self.config, self.config.data.section(split)
        size = section.sampler.batch_size or config.global_.global_batch_size or 1
        limit = size * getattr(config.engine, f"{split}_iters", -1)
        if limit < 0 or (scored and scored < limit):
            return None
        length = section.dataset.max_seq_len or config.model.max_position_embeddings
        return limit, length, config.global_.seed if section.dataset.shuffle else None


def compare(paths: Sequence[Path], picture: Path) -> str:
    """Draws the curves, and returns the tables."""
    if picture.suffix.lower() != ".png":
        raise InputError(f"{picture}: the name of the picture ends in .png")
    runs = [_Run(path) for path in paths]
    rows = [["", *(run.name for run in runs)], *_results(runs)]
    settings = [flattened(run.config.as_dict()) for run in runs]
    differing = [
        [key, *(_shown(own.get(key)) for own in settings)]
        for key in dict.fromkeys(chain(*settings))
        if key != "Engine.save_load.output_dir"
        if any(own.get(key) != settings[0].get(key) for own in settings)
    ]
    rows += [[""], *differing] if differing else []
    picture.parent.mkdir(parents=True, exist_ok=True)
    written = write_keeping(picture, _draw(runs), is_picture)
    return f"{table(rows)}\n\ncurves: {printable(str(written))}"


def _results(runs: Sequence[_Run]) -> Iterator[list[str]]:
    def row(title: str, split: Split, name: str, values: list[Any], form: str) -> list[str]:
        having = [run for run, value in zip(runs, values, strict=True) if value is not None]
        reason = _why_unlike(having, split, name)
        cells = ("-" if value is None else format(value, form) for value in values)
        return [title, *cells, f"not comparable: {reason}" if reason else ""]

    yield ["steps", *(f"{max((x['step'] for x in run.records), default=0):,}" for run in runs)]
    if any(bests := [run.state.best for run in runs]):
        yield ["best step", *(f"{best.step:,}" if best else "-" for best in bests)]
    for result, split in _RESULTS.items():
        scores = [run.scores(result) for run in runs]
        for name in dict.fromkeys(chain(*scores)):
            yield row(f"{result} {name}", split, name, [own.get(name) for own in scores], ".4f")
    if any(speeds := [run.series("train", "tokens_per_s") for run in runs]):
        medians = [median(own.values()) if own else None for own in speeds]
        yield row("median tokens/s", "train", "tokens_per_s", medians, ",.0f")


def _why_unlike(runs: Sequence[_Run], split: Split, figure: str) -> str | None:
    """What keeps these runs' values of a figure from being compared, if anything."""
    figure, _, source = figure.partition("/")
    bases = [run.basis(split, source) for run in runs]

    def differs(field: str) -> bool:
        return any(getattr(x, field) != getattr(bases[0], field) for x in bases)

    has_texts = all(x.text for x in bases)
    other_tokens = differs("tokenizer") and (differs("text") or not has_texts)
    cuts_tokens = other_tokens and any(x.counts_tokens for x in bases)
    if figure == "tokens_per_s":
        return "the tokenizers differ" if other_tokens else None
    if differs("objective"):
        return "the objectives differ"
    if cuts_tokens and figure != "bits_per_byte":
        return "the tokenizers differ"
    if has_texts and not other_tokens and differs("text"):
        return "the data differs"
    if differs("part") or (other_tokens and any(x.part for x in bases)):
        return f"the runs may have scored different parts of the data; set Engine.{split}_iters=-1"
    is_split = cuts_tokens and any(x.dataset["split"] for x in bases)  # perhaps by tokens
    if is_split or (differs("dataset") and (other_tokens or not has_texts)):
        return "nothing shows that the runs scored the same text"
    return None


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_shown, value)) or "none"
    if isinstance(value, dict):  # a source of data
        return " x ".join(str(x) for x in value.values() if x != 1)
    return "-" if value is None else str(value)


def _draw(runs: Sequence[_Run]) -> bytes:
    from matplotlib.figure import Figure

    names = dict.fromkeys(name for run in runs for name in run.score_names())
    wanted: list[tuple[Split, str]] = [("eval", name) for name in names]
    wanted += [("train", name) for name in ("loss", "lr", "grad_norm", "tokens_per_s")]
    shown = [x for x in wanted if any(run.series(*x) for run in runs)] or [("train", "loss")]
    rows = math.ceil(len(shown) / _COLUMNS)
    figure = Figure(figsize=(11, 0.8 + 2.7 * rows), layout="constrained")
    for number, (split, name) in enumerate(shown, 1):
        plot = figure.add_subplot(rows, _COLUMNS, number)
        lines = [run.draw(plot, split, name, f"C{n}") for n, run in enumerate(runs)]
        is_unlike = _why_unlike([run for run in runs if run.series(split, name)], split, name)
        label_plot(plot, name, f"{split} {name}{', not comparable' if is_unlike else ''}")
    labels = [run.name.replace("$", r"\$") for run in runs]
    title = "a ring marks the best step" if any(run.state.best for run in runs) else None
    figure.legend(lines, labels, title=title, loc="outside upper center", ncols=3)
    return as_png(figure)
