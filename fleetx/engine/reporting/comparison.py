"""Several runs' results, settings and curves, from their output folders."""

import math
from collections.abc import Sequence
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from statistics import median
from typing import Any

from fleetx.checkpoint.manager import CheckpointManager, run_of_best
from fleetx.checkpoint.manifest import DamagedError, read_manifest
from fleetx.common.console import log, printable
from fleetx.common.errors import InputError
from fleetx.common.files import write_keeping
from fleetx.config.fields import flattened
from fleetx.config.loader import read_config
from fleetx.engine.output import CONFIG, METRICS
from fleetx.engine.reporting.curves import label_plot
from fleetx.engine.reporting.records import MetricsFile, Record, metrics_of
from fleetx.engine.resume import stored_settings

_COLUMNS = 2


class _Run:
    def __init__(self, path: Path) -> None:
        self.name, folder = str(path), run_of_best(path) or path
        if not (metrics := MetricsFile(folder / METRICS)).path.is_file():
            raise InputError(f"{folder} is no run's output folder: it holds no {METRICS}")
        self.best_step, settings = None, None
        for checkpoint in reversed(CheckpointManager.of_output(folder).paths().values()):
            with suppress(DamagedError):
                manifest = read_manifest(checkpoint)
                self.best_step = (manifest.state.get("best") or {}).get("step")
                settings = stored_settings(manifest)
                break
        self.settings = settings or flattened(read_config(str(folder / CONFIG), []).as_dict())
        self.records = metrics.outline(metrics.path.stat().st_size)
        if folder != path:
            if self.best_step is None:
                raise InputError(f"{folder} has had no validation, and so no best checkpoint")
            self.records = [x for x in self.records if x["step"] <= self.best_step]

    def series(self, split: str, name: str) -> dict[int, float]:
        own = (record for record in self.records if record["split"] == split)
        return {x["step"]: x[name] for x in own if isinstance(x.get(name), int | float)}

    def results(self) -> dict[str, str]:
        latest = {record["split"]: record for record in self.records}
        results = {"steps": f"{max((x['step'] for x in self.records), default=0):,}"}
        for split, record in latest.items():
            results |= _scores(split, record)
        if self.best_step is not None:
            results["best step"] = f"{self.best_step:,}"
        for record in self.records:
            if (record["split"], record["step"]) == ("eval", self.best_step):
                results |= _scores("best", record)
        if speeds := self.series("train", "tokens_per_s"):
            results["median tokens/s"] = f"{median(speeds.values()):,.0f}"
        return results


def compare(paths: Sequence[Path], picture: Path) -> str:
    """Draws the curves, and returns the tables."""
    if picture.suffix.lower() != ".png":
        raise InputError(f"{picture}: the name of the picture ends in .png")
    runs = [_Run(path) for path in paths]
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    keys.pop("Engine.save_load.output_dir", None)
    differing = [x for x in keys if any(r.settings.get(x) != runs[0].settings.get(x) for r in runs)]
    if {"Model.tokenizer", "Model.vocab_size"} & set(differing):
        log.warning("the tokenizers differ, so compare bits_per_byte, and not the losses")
    results = [run.results() for run in runs]
    names = dict.fromkeys(name for own in results for name in own)
    rows = [["", *(run.name for run in runs)]]
    rows += [[name, *(own.get(name, "-") for own in results)] for name in names]
    rows += [[""] * len(rows[0])] * bool(differing)
    rows += [[key, *(_shown(run.settings.get(key)) for run in runs)] for key in differing]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    picture.parent.mkdir(parents=True, exist_ok=True)
    written = write_keeping(picture, _draw(runs), lambda head: b"Matplotlib" in head[:256])
    return printable("\n".join([*lines, "", f"curves: {written}"]))


def _scores(title: str, record: Record) -> dict[str, str]:
    scores = {"loss": record["loss"]} | metrics_of(record)
    return {f"{title} {x}": f"{y:.4f}" for x, y in scores.items() if isinstance(y, int | float)}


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
        label_plot(plot, name, f"{split} {name}")
    names = [run.name.replace("$", r"\$") for run in runs]
    figure.legend(figure.axes[0].lines, names, loc="outside upper center", ncols=3)
    figure.supxlabel("step", fontsize=10)
    figure.savefig(picture := BytesIO(), format="png", dpi=100)
    return picture.getvalue()
