"""Streams documents through a tokenizer into token files, on all cores and in flat memory.

The files are PaddleFleetX's, with a few entries of our own in the index.
"""

import hashlib
import io
import json
import os
import shutil
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import astuple
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from fleetx import __version__
from fleetx.common.console import log, progress_bars
from fleetx.common.errors import InputError, counted
from fleetx.common.files import naming, partial_of, replacing
from fleetx.common.heartbeat import heartbeat
from fleetx.common.locks import stale_lock_advice
from fleetx.common.machine import thread_count
from fleetx.data.batching import prefetched
from fleetx.data.pretraining.documents import Chunk, Document, chunks_of, read_documents
from fleetx.data.pretraining.token_files import (
    FORMAT_VERSION,
    IDS_ENDING,
    INDEX_ENDING,
    TokenFile,
    numpy_ids,
    sample_checksum,
)
from fleetx.data.readers.downloads import byte_columns
from fleetx.data.readers.formats import Reading
from fleetx.data.readers.streams import RemoteFile
from fleetx.data.tokenizers.base import Ids, Tokenizer, in_batches

_LONGEST_ENTRY = 2**31 - 1  # `lens` is int32, so a longer document takes several entries
_BATCH_CHARACTERS_PER_CORE = 1 << 19
_SECONDS_BETWEEN_NOTES = 2  # of the progress, each of which syncs the files


class Place(NamedTuple):
    """How much has been written."""

    tokens: int = 0
    entries: int = 0
    documents: int = 0


class TokenWriter:
    """Call `rewind` first. Its files outlast a failure if the caller has left a `note`."""

    def __init__(self, files: list[IO[bytes]], note: Path, tokenizer: Tokenizer) -> None:
        (self._ids, self._lens, self._docs), self.note, self._tokenizer = files, note, tokenizer
        self._dtype = np.dtype("<u2" if tokenizer.vocab_size < 65535 else "<i4")
        self._end = np.array([tokenizer.end_of_text], np.int32)
        self._tokens = self._document_start = self._entries = self._documents = 0

    @property
    def place(self) -> Place:
        return Place(self._tokens, self._entries, self._documents)

    def rewind(self, place: Place) -> bool:
        """Drops what follows the end of a document. False if the files do not reach so far."""
        _write_header(header := io.BytesIO(), self._dtype, 0)
        sizes = {
            self._ids: header.tell() + place.tokens * self._dtype.itemsize,
            self._lens: 4 * place.entries,
            self._docs: 8 * (place.documents + 1),  # it starts with a zero
        }
        if place.documents and any(x.seek(0, os.SEEK_END) < size for x, size in sizes.items()):
            return False
        for file, size in sizes.items():
            file.truncate(file.seek(size))
        self._tokens, self._entries, self._documents = place
        self._document_start = place.tokens
        return True

    def extend(self, ids: Ids) -> None:
        if self._tokens == self._document_start:
            ids = self._tokenizer.with_prefix(ids)
        self._ids.write(ids.astype(self._dtype).tobytes())
        self._tokens += len(ids)
        heartbeat.beat()

    def end_document(self) -> None:
        self.extend(self._end)
        while length := min(self._tokens - self._document_start, _LONGEST_ENTRY):
            self._lens.write(length.to_bytes(4, "little"))
            self._document_start += length
            self._entries += 1
        self._docs.write(self._entries.to_bytes(8, "little"))
        self._documents += 1

    def sync(self) -> None:
        for file in self._ids, self._lens, self._docs:
            file.flush()
            os.fsync(file.fileno())

    def finish(self, index_path: Path) -> None:
        self._ids.seek(0)
        _write_header(self._ids, self._dtype, self._tokens)  # NumPy leaves room to grow
        self.sync()
        ids = numpy_ids(Path(self._ids.name))
        with index_path.open("wb") as index:
            np.savez(
                index,
                lens=np.memmap(self._lens.name, "<i4", "r"),  # there may be billions
                docs=np.memmap(self._docs.name, "<i8", "r"),
                fleetx_version=FORMAT_VERSION,
                fleetx_crc32=sample_checksum(ids),
                fleetx_xxh3=TokenFile(ids.path, ids).scan().checksum,
                tokenizer=self._tokenizer.name,
                tokenizer_fingerprint=self._tokenizer.fingerprint,
            )


@contextmanager
def writing_tokens(prefix: Path, tokenizer: Tokenizer) -> Iterator[TokenWriter]:
    """Works in a hidden folder. The files take their names only if the block ends well."""
    folder, ids = partial_of(prefix), Path(f"{prefix}{IDS_ENDING}")
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(lock := folder / "lock").acquire(timeout=0))
        except Timeout:
            raise InputError(f"another job is writing {ids}. {stale_lock_advice(lock)}") from None
        note, paths = folder / "progress.json", [folder / x for x in ("ids", "lens", "docs")]
        stack.callback(lambda: None if note.exists() else shutil.rmtree(folder, ignore_errors=True))
        stack.enter_context(naming(ids))
        for path in paths:
            path.touch()
        writer = TokenWriter([stack.enter_context(x.open("r+b")) for x in paths], note, tokenizer)
        yield writer
        # The ids take their name first, so an index never stands without them.
        with replacing(Path(f"{prefix}{INDEX_ENDING}")) as index:
            writer.finish(index)
            paths[0].replace(ids)
        note.unlink(missing_ok=True)


def _write_header(file: IO[bytes], dtype: np.dtype[Any], count: int) -> None:
    header = {"descr": dtype.str, "fortran_order": False, "shape": (count,)}
    np.lib.format.write_array_header_1_0(file, header)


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
    sizes = [x.entry.size or 0 if isinstance(x, RemoteFile) else x.stat().st_size for x in files]
    with progress_bars(title, *byte_columns()) as bars:
        bar = bars.add_task("", total=sum(sizes) or None, completed=(before := sum(sizes[:done])))

        def show(position: int) -> None:
            bars.update(bar, completed=before + position)

        for file, size in zip(files[done:], sizes[done:], strict=True):
            yield read_documents(file, reading, show)
            before += size


def _stamp(file: Path) -> Sequence[object]:
    """A pipe never counts as unchanged, nor does a remote file that has no version."""
    if isinstance(file, RemoteFile):
        return file.stamp if file.entry.version else [time.time_ns()]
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
