"""Writes PaddleFleetX's token files, with a few entries of our own in the index."""

import io
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from fleetx.common.errors import InputError
from fleetx.common.files import naming, partial_of, replacing
from fleetx.common.heartbeat import heartbeat
from fleetx.common.locks import stale_lock_advice
from fleetx.data.pretraining.token_files import (
    FORMAT_VERSION,
    IDS_ENDING,
    INDEX_ENDING,
    TokenFile,
    numpy_ids,
    sample_checksum,
)
from fleetx.data.tokenizers.base import Ids, Tokenizer

_LONGEST_ENTRY = 2**31 - 1  # `lens` is int32, so a longer document takes several entries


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
