"""The cache folder, and writes that either happen whole or not at all."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def cache_folder(kind: str) -> Path:
    root = os.environ.get("FLEETX_CACHE")
    if not root:
        root = f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/fleetx"
    folder = Path(root).expanduser().absolute() / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def json_line(record: dict[str, Any]) -> str:
    # JSON has no NaN or infinity.
    finite = {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()
    }
    return json.dumps(finite) + "\n"


def sync(path: Path) -> None:
    """Waits until a file's content, or a folder's list of names, is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` if the block ends well."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
