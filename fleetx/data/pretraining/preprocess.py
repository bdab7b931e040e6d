"""Streams documents through a tokenizer into token files, on all cores and in flat memory."""

import hashlib
import json
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import astuple
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ValidationError
from rich.progress import BarColumn, DownloadColumn, TimeRemainingColumn, TransferSpeedColumn

from fleetx import __version__
from fleetx.common.console import log, progress_bars
from fleetx.common.errors import InputError, counted
from fleetx.common.files import replacing
from fleetx.common.machine import thread_count
from fleetx.data.batching import prefetched
from fleetx.data.pretraining.documents import Chunk, Document, chunks_of, read_documents
from fleetx.data.pretraining.token_writer import Place, TokenWriter, writing_tokens
from fleetx.data.readers.formats import Reading
from fleetx.data.tokenizers.base import Ids, Tokenizer, in_batches

_BATCH_CHARACTERS_PER_CORE = 1 << 19
_SECONDS_BETWEEN_NOTES = 2  # of the progress, each of which syncs the files


class Counts(NamedTuple):
    documents: int = 0
    tokens: int = 0
    empty: int = 0

    @classmethod
    def total(cls, parts: Iterable["Counts"]) -> "Counts":
        return cls(*map(sum, zip(*parts, strict=True)))

    def __str__(self) -> str:
        skipped = f", {self.empty:,} empty skipped" if self.empty else ""
        return f"{counted(self.documents, 'document')}, {self.tokens:,} tokens{skipped}"


class _Progress(BaseModel):
    """The first files, which an interrupted job has finished."""

    key: str  # of their names, sizes and times, and of how they were read
    counts: list[Counts]
    place: Place


class _FileEnd(NamedTuple):
    empty: int  # documents
    text: str = ""


def preprocess_files(
    files: Sequence[Path], reading: Reading, tokenizer: Tokenizer, prefix: Path
) -> list[Counts]:
    """Writes `<prefix>_ids.npy` and `<prefix>_idx.npz`, and returns each file's counts.

    After an error or a kill, the same call continues behind the last file that was finished.
    """
    stamps = [_stamp(file) for file in files]
    settings = [__version__, tokenizer.checksum, astuple(reading)]

    def key(count: int) -> str:
        return hashlib.sha256(json.dumps([settings, stamps[:count]]).encode()).hexdigest()

    with writing_tokens(prefix, tokenizer) as writer:
        counts, noted_at = _finished(writer, key), time.monotonic()
        if counts:
            log.info(f"continuing after {len(counts):,} of {counted(len(files), 'file')}")

        def note(place: Place) -> None:
            writer.sync()
            with replacing(writer.note) as partial:
                progress = _Progress(key=key(len(counts)), counts=counts, place=place)
                partial.write_text(progress.model_dump_json())

        place = writer.place
        documents = documents_with_progress(files, len(counts), reading, "tokenizing")
        try:
            with closing(documents):
                for of_file in _tokenize(documents, tokenizer, writer):
                    counts.append(of_file)
                    place = writer.place
                    if time.monotonic() - noted_at > _SECONDS_BETWEEN_NOTES:
                        note(place)
                        noted_at = time.monotonic()
        except (InputError, KeyboardInterrupt):
            if place.documents and place.tokens == Counts.total(counts).tokens:
                note(place)
            raise
        if not writer.place.documents:
            writer.note.unlink(missing_ok=True)
            others = " and the other files" if files[1:] else ""
            raise InputError(f"no text was found in {files[0]}{others}")
    return counts


def preprocess_documents(
    documents: Iterable[Document], tokenizer: Tokenizer, prefix: Path
) -> Counts:
    with writing_tokens(prefix, tokenizer) as writer:
        writer.rewind(Place())
        return Counts.total(_tokenize([documents], tokenizer, writer))


def documents_with_progress(
    files: Sequence[Path], done: int, reading: Reading, title: str
) -> Generator[Iterator[Document], None, None]:
    """Those of each file after the first `done`."""
    sizes = [file.stat().st_size for file in files]
    columns = BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    with progress_bars(title, *columns) as bars:
        bar = bars.add_task("", total=sum(sizes) or None, completed=(before := sum(sizes[:done])))

        def show(position: int) -> None:
            bars.update(bar, completed=before + position)

        for file, size in zip(files[done:], sizes[done:], strict=True):
            yield read_documents(file, reading, show)
            before += size


def _stamp(file: Path) -> tuple[str, int, int]:
    """A pipe never counts as unchanged."""
    status = file.stat()
    changed = status.st_mtime_ns if file.is_file() else time.time_ns()
    return str(file.absolute()), status.st_size, changed


def _finished(writer: TokenWriter, key: Callable[[int], str]) -> list[Counts]:
    """Takes the writer to the end of those files."""
    with suppress(FileNotFoundError, ValidationError):
        progress = _Progress.model_validate_json(writer.note.read_bytes())
        if progress.key == key(len(progress.counts)) and writer.rewind(progress.place):
            return progress.counts
        log.info("the files or options differ from the interrupted job's, so it starts anew")
    writer.note.unlink(missing_ok=True)
    writer.rewind(Place())
    return []


def _tokenize(
    files: Iterable[Iterable[Document]], tokenizer: Tokenizer, writer: TokenWriter
) -> Iterator[Counts]:
    """Yields as soon as a file's last token is written.

    The library spreads a batch over the cores, while this thread reads and writes others.
    """

    def encoded(batch: list[Chunk | _FileEnd]) -> Iterator[tuple[Chunk | _FileEnd, Ids]]:
        return zip(batch, tokenizer.encode([chunk.text for chunk in batch]), strict=True)

    start, limit = writer.place, _BATCH_CHARACTERS_PER_CORE * thread_count()
    # A short text costs more than its length.
    batches = in_batches(_chunks(files, tokenizer), lambda x: len(x.text) + 64, limit)
    for chunk, ids in chain.from_iterable(prefetched(encoded, batches, 2, are_large=True)):
        if isinstance(chunk, _FileEnd):
            end = writer.place
            yield Counts(end.documents - start.documents, end.tokens - start.tokens, chunk.empty)
            start = end
        else:
            writer.extend(ids[chunk.repeated :])
            if chunk.ends_document:
                writer.end_document()


def _chunks(
    files: Iterable[Iterable[Document]], tokenizer: Tokenizer
) -> Iterator[Chunk | _FileEnd]:
    for documents in files:
        empty = 0
        for document in documents:
            chunk = None
            for chunk in chunks_of(document, tokenizer):
                yield chunk
            empty += chunk is None
        yield _FileEnd(empty)
