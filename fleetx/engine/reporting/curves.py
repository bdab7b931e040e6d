"""curves.png: the task's metric and the loss, and below them the other measures of training."""

import time
from collections import defaultdict
from collections.abc import Iterable
from io import BytesIO
from itertools import chain
from typing import Any

from fleetx.common.console import shows_in_notebook
from fleetx.common.files import replacing
from fleetx.common.notebook import LiveOutput, as_picture
from fleetx.engine.output import CURVES, OutputFolder
from fleetx.engine.reporting.records import Record, Thinned, scores_of
from fleetx.engine.resume import RunState

_MEASURES = {
    "lr": "learning rate",
    "grad_norm": "gradient norm",
    "tokens_per_s": "tokens/s",
    "tflops": "TFLOP/s per device",
    "memory_gib": "peak memory, GiB",
    "loss_scale": "loss scale",
}
_COLORS = {"train": "C0", "eval": "C1", "test": "C2"}
_BY_SOURCE = " of each source"
_COLUMNS = 3
_GAP_INCHES = 0.7  # between two rows of plots, for a title above a factor such as 1e-5
_FEW_POINTS = 30  # each of which then gets a dot
_SECONDS_BETWEEN_DRAWINGS = 60
_FIRST_SECONDS_IN_A_NOTEBOOK = 3  # each drawing doubles them, since it takes time from the run


class History:
    """A run's reports, with the state that tells its best step and where its data changed."""

    def __init__(self, records: Iterable[Record], state: RunState) -> None:
        self.records, self.state = list(records), state

    def series(self, split: str, name: str) -> dict[int, float]:
        own = (record for record in self.records if record["split"] == split)
        return {x["step"]: x[name] for x in own if isinstance(x.get(name), int | float)}

    def score_names(self) -> list[str]:
        known = {name: x for record in self.records for name, x in record.items() if x is not None}
        return list(scores_of(known, self.state.best_metric))

    def sources(self) -> dict[str, list[str]]:
        """For each score that the sources of the validation data have, their names."""
        names, found = self.score_names(), defaultdict(list)
        for score, _, source in (name.partition("/") for name in names):
            if source and score in names and self.series("eval", f"{score}/{source}"):
                found[score].append(source)
        return dict(found)

    def draw(self, plot: Any, split: str, name: str, color: str) -> Any:
        """Returns the line."""
        points, best = self.series(split, name), self.state.best
        style = "*" if split == "test" else ".-" if len(points) < _FEW_POINTS else "-"
        size = 12 if split == "test" else 6
        (line,) = plot.plot([*points], [*points.values()], style, color=color, ms=size, label=split)
        if split == "eval" and best and best.step in points:
            ring = {"color": color, "markersize": 12, "markerfacecolor": "none"}
            plot.plot(best.step, points[best.step], "o", label=f"best: step {best.step:,}", **ring)
        for step in self.state.new_data_steps if split == "train" else ():
            if step < max(points, default=0):
                plot.axvline(step, color=color, linestyle="--", linewidth=1, label="new data")
        return line


class Curves:
    def __init__(self, state: RunState, folder: OutputFolder) -> None:
        """`state` is the trainer's own, so each drawing has the best step so far."""
        self._state, self._folder, self._drawn_at = state, folder, time.monotonic()
        self._splits: dict[str, Thinned[Record]] = defaultdict(Thinned)
        self._in_cell = LiveOutput() if shows_in_notebook() else None
        self._pause = _FIRST_SECONDS_IN_A_NOTEBOOK if self._in_cell else _SECONDS_BETWEEN_DRAWINGS

    def show(self, record: Record) -> None:
        self._splits[record["split"]].add(record)
        if time.monotonic() - self._drawn_at > self._pause:
            self._pause = min(2 * self._pause, _SECONDS_BETWEEN_DRAWINGS)
            self._draw()

    def close(self) -> None:
        self._draw()

    def _draw(self) -> None:
        self._drawn_at = time.monotonic()
        figure = draw_curves(History(chain(*self._splits.values()), self._state))
        picture = figure and as_png(figure)
        if picture and self._in_cell:
            self._in_cell.show(as_picture(picture, f"the curves of {self._folder.path}"))
        if picture and self._folder.is_own():
            with replacing(self._folder.path / CURVES) as partial:
                partial.write_bytes(picture)


def draw_curves(run: History) -> Any:
    """A figure, or None if there is nothing to show."""
    from matplotlib.figure import Figure  # slow to import, and not needed to start a run

    names = [*run.score_names(), *(name for name in _MEASURES if run.series("train", name))]
    if set(run.series("train", "loss_scale").values()) == {1}:  # only float16 has another
        names.remove("loss_scale")
    if not names:
        return None
    sources = run.sources()
    apart = {f"{score}/{source}" for score, own in sources.items() for source in own}
    names = [name for name in names if name not in apart]
    wide = [name for name in dict.fromkeys([names[0], "loss", "reward"]) if name in names]
    wide += [name + _BY_SOURCE for name in wide if name in sources]
    names += [name + _BY_SOURCE for name in sources]
    small = [name for name in names if name not in wide]
    small += ["."] * (-len(small) % _COLUMNS)  # empty places
    grid: Any = [[name] * _COLUMNS for name in wide]
    grid += [small[n : n + _COLUMNS] for n in range(0, len(small), _COLUMNS)]
    inches = [2.65 if row[0] in wide else 1.15 for row in grid]
    height = sum(inches) + _GAP_INCHES * len(inches) + 0.3
    figure = Figure(figsize=(10, height))
    # Fixed, since a layout that Matplotlib works out takes as long as the drawing.
    margins = {"left": 0.085, "right": 0.98, "top": 1 - 0.3 / height, "bottom": 0.55 / height}
    margins |= {"wspace": 0.32, "hspace": _GAP_INCHES * len(inches) / sum(inches)}
    plots = figure.subplot_mosaic(grid, height_ratios=inches, gridspec_kw=margins)
    every_source = dict.fromkeys(chain(*sources.values()))
    colors = {source: f"C{len(_COLORS) + n}" for n, source in enumerate(every_source)}
    for name, plot in plots.items():
        plot.sharex(plots[wide[0]])
        for split, color in _COLORS.items():
            if run.series(split, name):
                run.draw(plot, split, name, color)
        if (score := name.removesuffix(_BY_SOURCE)) != name:
            for source in sources.get(score, ()):
                line = run.draw(plot, "eval", f"{score}/{source}", colors[source])
                line.set_label(source.replace("$", r"\$"))
        label_plot(plot, name, name)
        if name in wide and plot.lines:
            handles = {line.get_label(): line for line in plot.lines}  # each label once
            plot.legend(handles=handles.values(), fontsize=9)
    return figure


def label_plot(plot: Any, name: str, title: str) -> None:
    """The engine's measures have titles of their own, and an axis from 0."""
    from matplotlib.ticker import MaxNLocator

    plot.set_title(_MEASURES.get(name, title), fontsize=10, loc="left", parse_math=False)
    plot.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    plot.grid(alpha=0.3)
    if name in _MEASURES:
        plot.set_ylim(0, 1.05 * plot.get_ylim()[1])


def as_png(figure: Any) -> bytes:
    figure.supxlabel("step", fontsize=10)
    figure.savefig(picture := BytesIO(), format="png", dpi=100)
    return picture.getvalue()
