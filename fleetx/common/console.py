"""Logs and progress bars, both on standard error or in a notebook's cell."""

import errno
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from io import StringIO
from pathlib import Path
from typing import Any, Literal, TextIO

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, ProgressColumn, TimeRemainingColumn
from rich.table import Column, Table
from rich.text import Text

from fleetx.common.notebook import LiveOutput, as_text

# A command that a notebook runs seems to have a terminal, but no cell can move a cursor.
_IS_TERMINAL = False if "JPY_PARENT_PID" in os.environ else None
console = Console(
    stderr=True, force_terminal=_IS_TERMINAL, highlight=False, markup=False, emoji=False
)
log = logging.getLogger("fleetx")
# In the `extra` of a report of progress, its text for a terminal. A notebook leaves it out.
ON_A_TERMINAL = "on_a_terminal"
_CONTROL = re.compile("[\0-\b\v-\x1f\x7f-\x9f]")  # all but the tab and the line feed
_WIDTH = 1 << 20  # so that no path or command is wrapped or cut
_BRIEF_SECONDS = 1  # in a notebook, shorter work gets no bar


class _ConsoleHandler(logging.Handler):
    """Prints through `console`, which keeps lines above a live progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else None
        text = _labelled(record)
        text = getattr(record, ON_A_TERMINAL, text) if console.file.isatty() else text
        text = printable(text).encode(console.encoding, "replace").decode(console.encoding)
        console.print(text, style=style, soft_wrap=True)


class _NotebookHandler(logging.Handler):
    """A cell marks standard error in red. It shows the reports in place, and not line by line."""

    def emit(self, record: logging.LogRecord) -> None:
        if not hasattr(record, ON_A_TERMINAL):
            stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
            text = printable(_labelled(record)).encode(errors="replace").decode()
            print(text, file=stream, flush=True)


class _FileHandler(logging.FileHandler):
    """On a full disk it loses lines without a word, since the console has them too."""

    def flush(self) -> None:
        with suppress(OSError):
            super().flush()

    def handleError(self, record: logging.LogRecord) -> None:
        pass

    def format(self, record: logging.LogRecord) -> str:
        return f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] {printable(_labelled(record))}"


def _labelled(record: logging.LogRecord) -> str:
    label = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
    return label + record.getMessage()


log.addHandler(_NotebookHandler() if console.is_jupyter else _ConsoleHandler())
log.setLevel(log.level or logging.INFO)  # a user's program may have set it
log.propagate = False  # Paddle gives the root logger a handler of its own


def printable(text: str) -> str:
    """Text from a file or a model must not steer the terminal."""
    return _CONTROL.sub("\ufffd", text)


def hush_libraries() -> None:
    """Call after Paddle's import, which lets every library talk."""
    logging.getLogger().setLevel(logging.WARNING)


@contextmanager
def logging_to(path: Path, explain: Callable[[Exception], str]) -> Iterator[None]:
    """The file also gets the error that ends the block, in the words of `explain`."""
    handler = _FileHandler(path, encoding="utf-8", errors="backslashreplace")
    log.addHandler(handler)
    try:
        yield
    except Exception as error:  # the terminal gets it from the caller
        handler.handle(log.makeRecord(log.name, logging.ERROR, "", 0, explain(error), (), None))
        raise
    finally:
        log.removeHandler(handler)
        with suppress(OSError):
            handler.close()


class _Forgiving:
    """A stream that discards its output once its pipe or terminal has closed."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._forgiven():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._forgiven():
            self._stream.flush()

    @contextmanager
    def _forgiven(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.EPIPE, errno.EIO):  # a full disk may have room again
                discard(self._stream)


def discard(stream: TextIO) -> None:
    """Sends the rest to /dev/null, or Python would fail once more when it flushes at exit."""
    with Path(os.devnull).open("wb") as null:
        os.dup2(null.fileno(), stream.fileno())


@contextmanager
def outliving_the_terminal() -> Iterator[None]:
    """Within this block, no print or log line fails because nobody reads it any more."""
    out, err = _Forgiving(sys.stdout), _Forgiving(sys.stderr)
    with redirect_stdout(out), redirect_stderr(err):
        try:
            yield
        finally:
            out.flush()


class Bars(Progress):
    caption = ""  # below them

    def get_renderables(self) -> Iterator[RenderableType]:
        yield from super().get_renderables()
        if self.caption:
            yield Text(self.caption)


class _NotebookBars(Bars):
    """rich's own would need ipywidgets, which many notebooks lack or cannot show."""

    def __init__(self, *columns: ProgressColumn | str) -> None:
        super().__init__(*columns, console=console, disable=True)
        self._output = LiveOutput(_BRIEF_SECONDS)

    def update(self, *task: Any, **values: Any) -> None:
        super().update(*task, **values)
        self._output.offer(lambda: as_text(self.get_renderable()))

    def stop(self) -> None:
        self._output.erase()


def shows_in_notebook() -> bool:
    return console.is_jupyter and log.isEnabledFor(logging.INFO)


def progress_bars(*columns: ProgressColumn | str) -> Bars:
    """Bars that show only on a terminal or in a notebook, and leave nothing behind."""
    if shows_in_notebook():
        return _NotebookBars(*columns)
    shown = console.is_terminal and log.isEnabledFor(logging.INFO)
    return Bars(
        *columns,
        console=console,
        transient=True,
        disable=not shown,
        redirect_stdout=False,
        refresh_per_second=4,
    )


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float], None]]:
    """Yields a function that is told the fraction that is done."""
    with progress_bars(title, BarColumn(), TimeRemainingColumn()) as bars:
        bar = bars.add_task("", total=1)
        yield lambda done: bars.update(bar, completed=done)


def table(
    rows: Sequence[Iterable[str]], justify: Literal["left", "right"] = "left", indent: int = 0
) -> str:
    """A cell is text: neither markup nor escape sequences take effect."""
    cells = [[Text(printable(cell)) for cell in row] for row in rows]
    columns = (Column(justify=justify) for _ in max(cells, key=len, default=()))
    grid = Table.grid(*columns, padding=(0, 2, 0, 0))
    for row in cells:
        grid.add_row(*row)
    text = StringIO()
    Console(file=text, width=_WIDTH, color_system=None, force_jupyter=False).print(grid)
    return "\n".join(" " * indent + line.rstrip() for line in text.getvalue().splitlines())
