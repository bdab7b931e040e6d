"""Outputs of a notebook's cell that change in place. They need neither widgets nor JavaScript."""

import math
import time
from base64 import b64encode
from collections.abc import Callable
from io import StringIO
from typing import Any

from rich.console import Console, RenderableType
from rich.jupyter import JUPYTER_HTML_FORMAT

Content = dict[str, str]  # by MIME type
_SECONDS_PER_FRAME = 0.25
_WIDTH = 120


class LiveOutput:
    """It appears with its first content, which waits for `delay` seconds."""

    def __init__(self, delay: float = 0) -> None:
        self._due = time.monotonic() + delay
        self._handle: Any = None

    def show(self, content: Content) -> None:
        from IPython.display import display

        if self._handle:
            self._handle.update(content, raw=True)
        else:
            self._handle = display(content, raw=True, display_id=True)
        self._due = time.monotonic() + _SECONDS_PER_FRAME

    def offer(self, content: Callable[[], Content]) -> None:
        """Shows it unless the last frame is too young."""
        if time.monotonic() >= self._due:
            self.show(content())

    def erase(self) -> None:
        if self._handle:
            self.show({"text/plain": ""})
        self._due = math.inf


def as_text(shown: RenderableType) -> Content:
    """In colour, but without escape sequences. The HTML has the text escaped."""
    screen = Console(
        file=StringIO(), width=_WIDTH, record=True, force_jupyter=False, color_system="truecolor"
    )
    screen.print(shown)
    html = screen.export_html(clear=False, code_format=JUPYTER_HTML_FORMAT, inline_styles=True)
    return {"text/html": html, "text/plain": screen.export_text().rstrip()}


def as_picture(png: bytes, title: str) -> Content:
    return {"image/png": b64encode(png).decode(), "text/plain": title}
