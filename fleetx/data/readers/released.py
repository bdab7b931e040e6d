"""Version 0.1 found fewer files, and read some otherwise. Its runs go on with what they had."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from fleetx.data.readers.formats import FORMATS

# Not an argument, since users' modules reach the readers through `fleetx.table_files`.
_inputs: ContextVar[tuple[Path, ...]] = ContextVar("released inputs", default=())


@contextmanager
def reading_as_released(inputs: Iterable[Path]) -> Iterator[None]:
    token = _inputs.set(tuple(inputs))
    try:
        yield
    finally:
        _inputs.reset(token)


def is_released(path: Path) -> bool:
    return any(path.is_relative_to(folder) for folder in _inputs.get())


def released_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def was_found(path: Path, folder: Path, suffixes: Collection[str]) -> bool:
    """Whether that version took this file of a folder."""
    links = (x for x in path.relative_to(folder).parents[:-1] if (folder / x).is_symlink())
    suffix = released_suffix(path)
    is_new = FORMATS.get(suffix) in ("delimited", "arrow") and ".txt" in suffixes
    return (
        suffix in suffixes and suffix not in (".arrow", ".feather") and not (is_new or any(links))
    )
