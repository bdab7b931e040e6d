"""Results as Markdown tables, which read well in a terminal too."""

import platform
import re
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path

from benchmarks.turns import Result
from fleetx.common.machine import thread_count


def number(value: float) -> str:
    if value >= 1e6:
        return f"{value / 1e6:,.0f}M"
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def gibibytes(result: Result) -> str:
    return f"{result.peak_bytes / 2**30:.2f}"


def hardware() -> str:
    processor = platform.machine()
    with suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    packages = ["paddlepaddle", "torch", "transformers", "tokenizers"]
    found = (one for name in packages for one in distributions(name=name))
    versions = ", ".join(f"{one.name} {one.version}" for one in found)
    return f"{thread_count()} threads of {processor}; {versions}"


def print_table(columns: list[str], rows: list[list[str]]) -> None:
    widths = [max(map(len, cells)) for cells in zip(columns, *rows, strict=True)]
    for row in (columns, ["-" * width for width in widths], *rows):
        print(f"| {' | '.join(map(str.ljust, row, widths))} |")
