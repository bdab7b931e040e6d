"""Sends a run's reports to all their destinations, and shows its progress."""

import math
import time
from collections import defaultdict
from functools import partial

from rich.progress import (
    BarColumn,
    ProgressColumn,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from fleetx.common.console import ON_A_TERMINAL, log, printable, progress_bars, shows_in_notebook
from fleetx.common.notebook import Content, LiveOutput
from fleetx.config import Config
from fleetx.config.data_section import SPLITS
from fleetx.engine.output import METRICS, OutputFolder
from fleetx.engine.reporting.dashboards import Dashboards
from fleetx.engine.reporting.records import ENGINE_FIELDS, MetricsFile, Record, metrics_of
from fleetx.engine.resume import RunState
from fleetx.engine.schedule import TrainingSchedule

_WIDTH = 100
# Those that a terminal shows after the module's metrics, as far as there is room.
_SHORT_FIELDS = {
    "lr": "lr {:.2e}",
    "grad_norm": "grad {:.3g}",
    "mfu": "MFU {:.1%}",
    "epoch": "epoch {:.2f}",
    "memory_gib": "{:.2f} GiB",
}
_LONG_SECONDS = 1.0
_SECONDS_PER_FRAME = 0.1


class Reporter:
    """For rank 0. It first forgets what was reported after the step where the run resumes."""

    def __init__(
        self, config: Config, folder: OutputFolder, schedule: TrainingSchedule, state: RunState
    ) -> None:
        self._folder, self._last_step = folder, schedule.last_step
        is_resumed = schedule.start_is_saved
        self._file = MetricsFile(folder.path / METRICS)
        size = self._file.rewind(state.step if is_resumed else -1, state.owes_validation)
        self.latest = self._file.latest()
        history = partial(self._file.outline, size)
        self._in_cell = LiveOutput() if shows_in_notebook() else None
        if self._in_cell:  # which gives it the place above the curves
            self._in_cell.show(self._latest_lines())
        self.dashboards = Dashboards(config, folder, state, history, is_resumed)

    def report(self, record: Record) -> None:
        self._folder.require_own()
        title = self._title(record)
        log.info(_full_line(title, record), extra={ON_A_TERMINAL: _short_line(title, record)})
        self._file.append(record)
        self.latest[record["split"]] = record
        self.dashboards.show(record)
        if self._in_cell and record["split"] == "train":
            self._in_cell.offer(self._latest_lines)
        elif self._in_cell:
            self._in_cell.show(self._latest_lines())

    def close(self) -> None:
        if self._in_cell:
            self._in_cell.show(self._latest_lines())
        self.dashboards.close()

    def _title(self, record: Record) -> str:
        of = "" if self._last_step is None else f"/{self._last_step}"
        return f"[{record['split']}] step {record['step']}{of}"

    def _latest_lines(self) -> Content:
        records = (self.latest[split] for split in SPLITS if split in self.latest)
        lines = (_short_line(self._title(record), record) for record in records)
        return {"text/plain": printable("\n".join(lines))}


def _full_line(title: str, record: Record) -> str:
    known = {key: value for key, value in record.items() if value is not None}
    fields = [text.format(known[key]) for key, text in ENGINE_FIELDS.items() if key in known]
    at = len({"epoch", "loss"} & known.keys())
    fields[at:at] = [f"{name}: {value:.4f}" for name, value in metrics_of(record).items()]
    return f"{title}, {', '.join(fields) or 'no labels'}"


def _short_line(title: str, record: Record) -> str:
    loss, metrics = record["loss"], metrics_of(record)
    first = [title] if loss is None else [title, f"loss {loss:.4f}"]
    first += ["no labels"] if loss is None and not metrics else []
    first += [f"{record['found_inf']} skipped"] if record.get("found_inf") else []
    last = [f"{record['tokens_per_s']:,.0f} tokens/s"] if "tokens_per_s" in record else []
    overall, by_source = _short_scores(metrics, has_sources=record["split"] != "train")
    fields = overall + by_source
    fields += [text.format(record[key]) for key, text in _SHORT_FIELDS.items() if key in record]
    for field in fields:
        if field in by_source[:1] or len(", ".join([*first, field, *last])) <= _WIDTH:
            first.append(field)
    return ", ".join(first + last)


def _short_scores(metrics: dict[str, float], has_sources: bool) -> tuple[list[str], list[str]]:
    """The overall ones, and for each score those of all sources, so that a line omits no source."""
    overall: list[str] = []
    by_score: dict[str, list[str]] = defaultdict(list)
    for name, value in metrics.items():
        score, _, source = name.partition("/")
        (by_score[score] if source and has_sources else overall).append(f"{name} {value:.4g}")
    return overall, [", ".join(fields) for fields in by_score.values()]


class ProgressDisplay:
    """One bar for the run, and one within a long step or an evaluation."""

    def __init__(self, step: int, last_step: int | None) -> None:
        left: list[ProgressColumn | str] = [TimeRemainingColumn(), "left"]
        self.bars = progress_bars(
            SpinnerColumn(),
            TextColumn("{task.description}"),
            BarColumn(),
            "{task.fields[note]}",
            TimeElapsedColumn(),
            "elapsed",
            *([] if last_step is None else left),
        )
        self.bars.speed_estimate_period = math.inf  # a step may outlast rich's 30 seconds
        self._first, self._last = step, last_step
        self._run = self.bars.add_task("", total=last_step, completed=step, note="")
        self._part = self.bars.add_task("", total=1, note="", visible=False)
        self._part_done = 0.0
        self._step_started = time.monotonic()
        self._steps_are_long = True  # until one has been timed
        self._shown = -math.inf
        self.within_step(step, 0)

    def within_step(self, steps_done: int, fraction: float) -> None:
        now = time.monotonic()
        if fraction == 0:
            if steps_done > self._first:
                self._steps_are_long = now - self._step_started > _LONG_SECONDS
            self._step_started = now
        if now - self._shown < _SECONDS_PER_FRAME and steps_done + 1 != self._last:
            return
        self._shown = now
        of = "" if self._last is None else f"/{self._last}"
        self.bars.update(
            self._run, description=f"step {steps_done}{of}", completed=steps_done + fraction
        )
        self.within("this step", fraction, visible=self._steps_are_long)

    def within(self, task: str, fraction: float, visible: bool = True) -> None:
        if visible and (fraction == 0 or fraction < self._part_done):  # its clocks start anew
            self.bars.reset(self._part, note="")
        self._part_done = fraction
        self.bars.update(
            self._part,
            description=task,
            completed=fraction,
            note=f"{fraction:.0%}",
            visible=visible,
        )

    def show(self, loss: float | None, metrics: dict[str, float]) -> None:
        self.bars.update(self._run, note="" if loss is None else f"loss {loss:.4f}")
        self.bars.caption = printable(", ".join(f"{name}={x:.4g}" for name, x in metrics.items()))
