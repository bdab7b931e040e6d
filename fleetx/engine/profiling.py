"""Paddle's profiler around the steps that `Profiler.scheduler` names."""

import contextlib
import io
from collections.abc import Callable, Iterator
from pathlib import Path

from paddle import profiler as paddle_profiler

from fleetx.common.console import log
from fleetx.config.schema import ProfilerConfig


@contextlib.contextmanager
def profiling(config: ProfilerConfig, rank: int) -> Iterator[Callable[[], None]]:
    """Yields the function to call after each step."""
    if not config.enable:
        yield lambda: None
        return
    folder = Path(config.profiler_log).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    export = paddle_profiler.export_chrome_tracing(str(folder), f"rank{rank}")
    recorded = []

    def on_trace(profiler: paddle_profiler.Profiler) -> None:
        export(profiler)
        views = paddle_profiler.SummaryView
        brief = [views.OverView, views.OperatorView, views.KernelView, views.UDFView]
        with contextlib.redirect_stdout(io.StringIO()) as tables:
            profiler.summary(op_detail=config.detailed, views=None if config.detailed else brief)
        log.info(f"{tables.getvalue().rstrip()}\nprofile written to {folder}")
        recorded.append(True)

    with paddle_profiler.Profiler(
        scheduler=tuple(config.scheduler),
        on_trace_ready=on_trace,
        record_shapes=config.detailed,
        profile_memory=config.detailed,
    ) as profiler:
        yield profiler.step
    if not recorded:
        log.warning("the run ended before Profiler.scheduler's first step, so there is no profile")
