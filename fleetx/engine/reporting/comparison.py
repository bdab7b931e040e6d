"""Several runs' results, settings and curves, from their output folders."""

import math
from collections.abc import Sequence
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from fleetx.checkpoint.manager import CheckpointManager, run_of_best
from fleetx.checkpoint.manifest import DamagedError, Manifest, read_manifest
from fleetx.common.console import printable, table
from fleetx.common.errors import InputError
from fleetx.common.files import write_keeping
from fleetx.config.fields import flattened
from fleetx.config.loader import read_config
from fleetx.engine.output import CONFIG, METRICS
from fleetx.engine.reporting.curves import label_plot
from fleetx.engine.reporting.likeness import Basis, why_unlike
from fleetx.engine.reporting.records import MetricsFile, Record, metrics_of
from fleetx.engine.resume import stored_settings

_COLUMNS = 2


class _Row(NamedTuple):
    title: str
    figure: tuple[str, str] | None = None  # the split and the name of a measured one


class _Run:
    def __init__(self, path: Path) -> None:
        self.name, folder = str(path), run_of_best(path) or path
        if not (metrics := MetricsFile(folder / METRICS)).path.is_file():
            raise InputError(f"{folder} is no run's output folder: it holds no {METRICS}")
        self._manifest = manifest = _newest_manifest(folder)
        self.best_step = (manifest.state.get("best") or {}).get("step") if manifest else None
        self.settings = (
            stored_settings(manifest)
            if manifest
            else flattened(read_config(str(folder / CONFIG), []).as_dict())
        )
        self.records = metrics.outline(metrics.path.stat().st_size)
        if folder != path:
            if self.best_step is None:
                raise InputError(f"{folder} has had no validation, and so no best checkpoint")
            self.records = [x for x in self.records if x["step"] <= self.best_step]

    def series(self, split: str, name: str) -> dict[int, float]:
        own = (record for record in self.records if record["split"] == split)
        return {x["step"]: x[name] for x in own if isinstance(x.get(name), int | float)}

    def basis(self, split: str) -> Basis:
        return Basis.of(split, self.settings, self._manifest)

    def results(self) -> dict[_Row, str]:
        latest = {record["split"]: record for record in self.records}
        results = {_Row("steps"): f"{max((x['step'] for x in self.records), default=0):,}"}
        for split, record in latest.items():
            results |= _scores(split, record)
        if self.best_step is not None:
            results[_Row("best step")] = f"{self.best_step:,}"
        for record in self.records:
            if (record["split"], record["step"]) == ("eval", self.best_step):
                results |= _scores("best", record)
        if speeds := self.series(*(speed := ("train", "tokens_per_s"))):
            results[_Row("median tokens/s", speed)] = f"{median(speeds.values()):,.0f}"
        return results


def compare(paths: Sequence[Path], picture: Path) -> str:
    """Draws the curves, and returns the tables."""
    if picture.suffix.lower() != ".png":
        raise InputError(f"{picture}: the name of the picture ends in .png")
    runs = [_Run(path) for path in paths]
    results = [run.results() for run in runs]
    rows = [["", *(run.name for run in runs)]]
    for row in dict.fromkeys(row for own in results for row in own):
        having = [run for run, own in zip(runs, results, strict=True) if row in own]
        reason = row.figure and _why_unlike(having, *row.figure)
        note = f"not comparable: {reason}" if reason else ""
        rows.append([row.title, *(own.get(row, "-") for own in results), note])
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    keys.pop("Engine.save_load.output_dir", None)
    differing = [x for x in keys if any(r.settings.get(x) != runs[0].settings.get(x) for r in runs)]
    rows += [[""]] if differing else []
    rows += [[key, *(_shown(run.settings.get(key)) for run in runs)] for key in differing]
    picture.parent.mkdir(parents=True, exist_ok=True)
    written = write_keeping(picture, _draw(runs), lambda head: b"Matplotlib" in head[:256])
    return f"{table(rows)}\n\ncurves: {printable(str(written))}"


def _newest_manifest(folder: Path) -> Manifest | None:
    for checkpoint in reversed(CheckpointManager.of_output(folder).paths().values()):
        with suppress(DamagedError):
            return read_manifest(checkpoint)
    return None


def _why_unlike(runs: Sequence[_Run], split: str, name: str) -> str | None:
    return why_unlike(split, name, [run.basis(split) for run in runs]) if len(runs) > 1 else None


def _scores(title: str, record: Record) -> dict[_Row, str]:
    scores = {"loss": record["loss"]} | metrics_of(record)
    return {
        _Row(f"{title} {name}", (record["split"], name)): f"{value:.4f}"
        for name, value in scores.items()
        if isinstance(value, int | float)
    }


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_shown, value)) or "none"
    if isinstance(value, dict):  # a source of data
        return " x ".join(str(x) for x in value.values() if x != 1)
    return "-" if value is None else str(value)


def _draw(runs: Sequence[_Run]) -> bytes:
    from matplotlib.figure import Figure

    evaluations = (x for run in runs for x in run.records if x["split"] == "eval")
    metrics = dict.fromkeys(name for record in evaluations for name in metrics_of(record))
    wanted = [("train", "loss"), *(("eval", name) for name in ("loss", *metrics))]
    wanted += [("train", name) for name in ("lr", "grad_norm", "tokens_per_s")]
    shown = [x for x in wanted if any(run.series(*x) for run in runs)] or wanted[:1]
    rows = math.ceil(len(shown) / _COLUMNS)
    figure = Figure(figsize=(11, 0.8 + 2.7 * rows), layout="constrained")
    for number, (split, name) in enumerate(shown, 1):
        plot = figure.add_subplot(rows, _COLUMNS, number)
        for points in (run.series(split, name) for run in runs):
            plot.plot(list(points), list(points.values()), ".-" if len(points) < 30 else "-")
        is_unlike = _why_unlike([run for run in runs if run.series(split, name)], split, name)
        label_plot(plot, name, f"{split} {name}{', not comparable' if is_unlike else ''}")
    names = [run.name.replace("$", r"\$") for run in runs]
    figure.legend(figure.axes[0].lines, names, loc="outside upper center", ncols=3)
    figure.supxlabel("step", fontsize=10)
    figure.savefig(picture := BytesIO(), format="png", dpi=100)
    return picture.getvalue()
