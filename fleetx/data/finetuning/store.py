"""Arrays made from a finetuning set's files, kept in the cache with what the log said of them."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.common.files import replacing
from fleetx.data.cache import cached, content_hash
from fleetx.data.readers.finding import rereadable

Note = tuple[int, str]  # a level and a line of the log
_LIBRARIES = "chardet", "jinja2", "pyarrow", "tokenizers"  # that read, render or tokenize


class Entry(NamedTuple):
    arrays: dict[str, NDArray[Any]]
    facts: dict[str, Any]  # JSON values


class Store:
    """One job's passes over its files. All see the same content, and a note is logged once."""

    def __init__(self) -> None:
        self._hashes: dict[Path, str] = {}
        self._said: set[Note] = set()

    def has_read(self, file: Path) -> bool:
        return file in self._hashes

    def entry(
        self, files: Sequence[Path], key: object, work: str, make: Callable[[], Entry]
    ) -> Entry:
        """What `make` gives, now or in an earlier run, for these files and this JSON `key`."""

        def write(prefix: Path) -> None:
            with self.reading(files) as notes:
                entry = make()
            _save(prefix, entry, notes)

        # The names decide the format, and stand in the notes.
        content = [(str(file), self._hash(file)) for file in files]
        entry, notes = cached("examples", [_code_version(), content, key], work, _load, write)
        for note in notes:
            if self._is_new(note):
                log.log(*note)
        return entry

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


def _save(prefix: Path, entry: Entry, notes: list[Note]) -> None:
    """The checksum comes last, and marks the entry as whole."""
    path, values = prefix.with_suffix(".npz"), json.dumps([entry.facts, notes]).encode()
    arrays: dict[str, Any] = entry.arrays | {"json": np.frombuffer(values, np.uint8)}
    with replacing(path) as partial, partial.open("wb") as file:
        np.savez(file, **arrays)
    with replacing(prefix.with_suffix(".sha256")) as partial:
        partial.write_text(content_hash(path))


def _load(prefix: Path) -> tuple[Entry, list[Note]] | None:
    path = prefix.with_suffix(".npz")
    with suppress(FileNotFoundError):
        if prefix.with_suffix(".sha256").read_bytes() == content_hash(path).encode():
            with np.load(path, allow_pickle=False) as file:
                arrays = dict(file)
            facts, notes = json.loads(arrays.pop("json").tobytes())
            return Entry(arrays, facts), [(level, line) for level, line in notes]
    return None


@cache
def _code_version() -> list[str]:
    """By the source itself, so that no change to it can leave an entry stale."""
    sources = sorted(Path(__file__).parents[2].rglob("*.py"))
    own = hashlib.sha256(b"".join(source.read_bytes() for source in sources))
    return [own.hexdigest(), *map(version, _LIBRARIES)]
