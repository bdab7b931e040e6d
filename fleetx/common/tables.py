"""Tables as plain text, for the terminal and the log."""

from collections.abc import Iterable, Sequence
from io import StringIO
from typing import Literal

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from fleetx.common.console import printable

_WIDTH = 1 << 20  # so that no path or command is wrapped or cut


def table(
    rows: Sequence[Iterable[str]], justify: Literal["left", "right"] = "left", indent: int = 0
) -> str:
    """A cell is text: neither markup nor escape sequences take effect."""
    cells = [[Text(printable(cell)) for cell in row] for row in rows]
    columns = (Column(justify=justify) for _ in max(cells, key=len, default=()))
    grid = Table.grid(*columns, padding=(0, 2, 0, 0))
    for row in cells:
        grid.add_row(*row)
    Console(file=(text := StringIO()), width=_WIDTH, color_system=None).print(grid)
    return "\n".join(" " * indent + line.rstrip() for line in text.getvalue().splitlines())
