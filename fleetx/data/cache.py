"""What is made from users' files is made once, by one process, and then kept in the cache."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.common.files import blocks_of, cache_folder, describe_file, replacing
from fleetx.common.locks import locked
from fleetx.data.readers.finding import rereadable

Entry = TypeVar("Entry")
Values = dict[str, Any]  # NumPy arrays and JSON values
Note = tuple[int, str]  # a level and a line of the log
# Those that read, render or tokenize.
_LIBRARIES = ("chardet", "jinja2", "pyarrow", "tokenizers", "sentencepiece")


def cached(
    folder: str,
    key: object,
    work: str,
    find: Callable[[Path], Entry | None],
    write: Callable[[Path], object],
) -> Entry:
    """`key` is JSON, and covers all that decides the entry.

    `find` and `write` get the prefix of its files. `find` gives None unless they are whole.
    """
    prefix = cache_folder(folder) / hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]
    if (entry := find(prefix)) is not None:
        return entry
    with locked(Path(f"{prefix}.lock"), work):
        if (entry := find(prefix)) is None:
            write(prefix)
            entry = find(prefix)
    if entry is None:
        raise InputError(f"{prefix}* cannot be read back; set FLEETX_CACHE to another folder")
    return entry


def cached_values(folder: str, key: object, work: str, make: Callable[[], Values]) -> Values:
    return cached(folder, key, work, _load, lambda prefix: _save(prefix, make()))


def content_hash(path: Path) -> str:
    digest = hashlib.sha256()
    for block in blocks_of(path):
        digest.update(block)
    return digest.hexdigest()


class FileCache:
    """What one job derives from its data files, with what the log said of them.

    All its passes over a file see the same content, and a line is logged once.
    """

    def __init__(self) -> None:
        self._hashes: dict[Path, str] = {}
        self._said: set[Note] = set()

    def has_read(self, file: Path) -> bool:
        return file in self._hashes

    def get(
        self, files: Sequence[Path], key: object, work: str, make: Callable[[], Values]
    ) -> Values:
        """What `make` gives, now or in an earlier run, for these files and this JSON `key`."""

        def with_notes() -> Values:
            with self.reading(files) as notes:
                return make() | {"notes": notes}

        # The names decide the format, and stand in the notes.
        content = [(str(file), self._hash(file)) for file in files]
        values = cached_values("examples", [_code_version(), content, key], work, with_notes)
        for level, line in values.pop("notes"):
            if self._is_new((level, line)):
                log.log(level, line)
        return values

    @contextmanager
    def reading(self, files: Sequence[Path]) -> Iterator[list[Note]]:
        """For a pass over files, which must be as they first were. Yields what the pass logs.

        That has all levels, since the rank that does the work may be one that shows only warnings.
        """
        notes: list[Note] = []
        level, hashes = log.level, [self._hash(file) for file in files]

        def record(line: logging.LogRecord) -> bool:
            notes.append(note := (line.levelno, line.getMessage()))
            return line.levelno >= level and self._is_new(note)

        log.setLevel(logging.INFO)
        log.addFilter(record)
        try:
            yield notes
        finally:
            log.removeFilter(record)
            log.setLevel(level)
        for file, first in zip(files, hashes, strict=True):
            if content_hash(rereadable(file)) != first:
                raise InputError(
                    f"{file} changed while it was in use; try again once it is complete"
                )

    def _hash(self, file: Path) -> str:
        if file not in self._hashes:
            self._hashes[file] = content_hash(rereadable(file))
        return self._hashes[file]

    def _is_new(self, note: Note) -> bool:
        is_new = note not in self._said
        self._said.add(note)
        return is_new


def _save(prefix: Path, values: Values) -> None:
    """The checksum comes last, and marks the entry as whole."""
    arrays: Values = {name: x for name, x in values.items() if isinstance(x, np.ndarray)}
    others = json.dumps({name: x for name, x in values.items() if name not in arrays})
    with replacing(path := prefix.with_suffix(".npz")) as partial, partial.open("wb") as file:
        np.savez(file, json=np.frombuffer(others.encode(), np.uint8), **arrays)
    with replacing(prefix.with_suffix(".crc32")) as partial:
        partial.write_bytes(_checksum(path))


def _load(prefix: Path) -> Values | None:
    path = prefix.with_suffix(".npz")
    with suppress(FileNotFoundError):
        if prefix.with_suffix(".crc32").read_bytes() == _checksum(path):
            with np.load(path, allow_pickle=False) as file:
                arrays = dict(file)
            return json.loads(arrays.pop("json").tobytes()) | arrays
    return None


def _checksum(path: Path) -> bytes:
    return describe_file(path).model_dump_json().encode()


@cache
def _code_version() -> list[str]:
    """By the source itself, so that no change to it can leave an entry stale."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    own = hashlib.sha256(b"".join(source.read_bytes() for source in sources))
    return [own.hexdigest(), *map(version, _LIBRARIES)]
