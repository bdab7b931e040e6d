"""The terminal's progress bars: one for the run, and one within a long step or an evaluation."""

import math
import time

from rich.progress import (
    BarColumn,
    ProgressColumn,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from fleetx.common.console import printable, progress_bars

_LONG_SECONDS = 1.0
_SECONDS_PER_FRAME = 0.1


class ProgressDisplay:
    def __init__(self, step: int, last_step: int | None) -> None:
        left: list[ProgressColumn | str] = [TimeRemainingColumn(), "left"]
        self._bars = progress_bars(
            SpinnerColumn(),
            TextColumn("{task.description}"),
            BarColumn(),
            "{task.fields[note]}",
            TimeElapsedColumn(),
            "elapsed",
            *([] if last_step is None else left),
        )
        self._bars.speed_estimate_period = math.inf  # a step may outlast rich's 30 seconds
        self._first, self._last = step, last_step
        self._run = self._bars.add_task("", total=last_step, completed=step, note="")
        self._part = self._bars.add_task("", total=1, note="", visible=False)
        self._part_done = 0.0
        self._step_started = time.monotonic()
        self._steps_are_long = True  # until one has been timed
        self._shown = -math.inf
        self.within_step(step, 0)

    def __enter__(self) -> "ProgressDisplay":
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bars.stop()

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
        self._bars.update(
            self._run, description=f"step {steps_done}{of}", completed=steps_done + fraction
        )
        self.within("this step", fraction, visible=self._steps_are_long)

    def within(self, task: str, fraction: float, visible: bool = True) -> None:
        if visible and (fraction == 0 or fraction < self._part_done):  # its clocks start anew
            self._bars.reset(self._part, note="")
        self._part_done = fraction
        self._bars.update(
            self._part,
            description=task,
            completed=fraction,
            note=f"{fraction:.0%}",
            visible=visible,
        )

    def show(self, loss: float, metrics: dict[str, float]) -> None:
        self._bars.update(self._run, note=f"loss {loss:.4f}")
        self._bars.caption = printable(", ".join(f"{name}={x:.4g}" for name, x in metrics.items()))
