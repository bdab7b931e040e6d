"""curves.png: the losses, and below them the metrics and the other measures of training."""

import time
from array import array
from collections import defaultdict
from collections.abc import Iterable
from io import BytesIO
from itertools import chain
from typing import Any

from fleetx.common.files import replacing
from fleetx.engine.output import CURVES, OutputFolder
from fleetx.engine.reporting.records import Record, Thinned, metrics_of

_SMALL_PLOTS = {
    "lr": "learning rate",
    "grad_norm": "gradient norm",
    "tokens_per_s": "tokens/s",
    "tflops": "TFLOP/s per device",
    "memory_gib": "peak memory, GiB",
    "loss_scale": "loss scale",
}
_STYLES = {"train": "-C0", "eval": "o-C1", "test": "*C2"}
_COLUMNS = 3
_SECONDS_BETWEEN_DRAWINGS = 60


class Curves:
    def __init__(self, folder: OutputFolder) -> None:
        self._folder, self._drawn_at = folder, time.monotonic()
        self._splits: dict[str, Thinned[Record]] = defaultdict(Thinned)

    def show(self, record: Record) -> None:
        self._splits[record["split"]].add(record)
        if time.monotonic() - self._drawn_at > _SECONDS_BETWEEN_DRAWINGS:
            self._draw()

    def close(self) -> None:
        self._draw()

    def _draw(self) -> None:
        self._drawn_at = time.monotonic()
        picture = draw_curves(chain(*self._splits.values()))
        if picture and self._folder.is_own():
            with replacing(self._folder.path / CURVES) as partial:
                partial.write_bytes(picture)


def draw_curves(records: Iterable[Record]) -> bytes | None:
    from matplotlib.figure import Figure  # slow to import, and not needed to start a run

    series: dict[tuple[str, str], array[float]] = defaultdict(lambda: array("d"))
    for record in records:
        for name in ("loss", *_SMALL_PLOTS, *metrics_of(record)):
            if record.get(name) is not None:
                series[record["split"], name].extend((record["step"], record[name]))
    if set(series.get(("train", "loss_scale"), [])[1::2]) == {1}:  # only float16 has another
        del series["train", "loss_scale"]
    if not series:
        return None

    shown = dict.fromkeys(name for _, name in series if name != "loss")
    names = sorted(shown, key=lambda name: name in _SMALL_PLOTS)  # the module's come first
    names += ["."] * (-len(names) % _COLUMNS)  # empty places
    grid: Any = [names[n : n + _COLUMNS] for n in range(0, len(names), _COLUMNS)]
    figure = Figure(figsize=(10, 4 + 1.7 * len(grid)), layout="constrained")
    plots = figure.subplot_mosaic(
        [["loss"] * _COLUMNS, *grid], height_ratios=[2.5, *[1] * len(grid)]
    )
    for (split, name), points in series.items():
        style = _STYLES[split] if len(points) > 2 or split != "train" else ".C0"
        size = 12 if split == "test" else 4
        plots[name].plot(points[0::2], points[1::2], style, label=split, markersize=size)
    for name, plot in plots.items():
        label_plot(plot, name, name)
    if plots["loss"].lines:
        plots["loss"].legend(fontsize=9)
    figure.supxlabel("step", fontsize=10)
    figure.savefig(picture := BytesIO(), format="png", dpi=100)
    return picture.getvalue()


def label_plot(plot: Any, name: str, title: str) -> None:
    """The engine's measures have titles of their own, and an axis from 0."""
    from matplotlib.ticker import MaxNLocator

    plot.set_title(_SMALL_PLOTS.get(name, title), fontsize=10, loc="left", parse_math=False)
    plot.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    plot.grid(alpha=0.3)
    if name in _SMALL_PLOTS:
        plot.set_ylim(0, 1.05 * plot.get_ylim()[1])
