"""Writes PaddleFleetX's token files, with a few entries of our own in the index."""

import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from shutil import copyfileobj
from typing import IO, Any

import numpy as np

from fleetx.common.files import replacing
from fleetx.common.heartbeat import heartbeat
from fleetx.data.pretraining.token_files import (
    FORMAT_VERSION,
    IDS_ENDING,
    INDEX_ENDING,
    numpy_ids,
    sample_checksum,
)
from fleetx.data.tokenizers.base import Ids, Tokenizer

_LONGEST_ENTRY = 2**31 - 1  # `lens` is int32, so a longer document takes several entries


class TokenWriter:
    def __init__(self, ids: IO[bytes], lens: IO[bytes], docs: IO[bytes], tokenizer: Tokenizer):
        self._ids, self._lens, self._docs, self._tokenizer = ids, lens, docs, tokenizer
        self._dtype = np.dtype("<u2" if tokenizer.vocab_size < 65535 else "<i4")
        self._end = np.array([tokenizer.end_of_text], np.int32)
        self.token_count = self._document_start = self._entries = 0
        _write_header(ids, self._dtype, 0)
        docs.write(bytes(8))

    def extend(self, ids: Ids) -> None:
        if self.token_count == self._document_start:
            ids = self._tokenizer.with_prefix(ids)
        self._ids.write(ids.astype(self._dtype).tobytes())
        self.token_count += len(ids)
        heartbeat.beat()

    def end_document(self) -> None:
        self.extend(self._end)
        while length := min(self.token_count - self._document_start, _LONGEST_ENTRY):
            self._lens.write(length.to_bytes(4, "little"))
            self._document_start += length
            self._entries += 1
        self._docs.write(self._entries.to_bytes(8, "little"))

    def finish(self, index_path: Path) -> None:
        self._ids.seek(0)
        _write_header(self._ids, self._dtype, self.token_count)  # NumPy leaves room to grow
        self._ids.flush()
        notes = {
            "fleetx_version": FORMAT_VERSION,
            "fleetx_crc32": sample_checksum(numpy_ids(Path(self._ids.name))),
            "tokenizer": self._tokenizer.name,
            "tokenizer_fingerprint": self._tokenizer.fingerprint,
        }
        with zipfile.ZipFile(index_path, "w") as index:
            for name, values, dtype in (("lens", self._lens, "<i4"), ("docs", self._docs, "<i8")):
                with index.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    _write_header(entry, np.dtype(dtype), values.tell() // np.dtype(dtype).itemsize)
                    values.seek(0)
                    copyfileobj(values, entry)
            for name, note in notes.items():
                with index.open(f"{name}.npy", "w") as entry:
                    np.save(entry, np.array(note))


@contextmanager
def writing_tokens(prefix: Path, tokenizer: Tokenizer) -> Iterator[TokenWriter]:
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        # The ids take their name first, so an index never stands without them.
        index_path = stack.enter_context(replacing(Path(f"{prefix}{INDEX_ENDING}")))
        ids_path = stack.enter_context(replacing(Path(f"{prefix}{IDS_ENDING}")))
        lens, docs = (stack.enter_context(tempfile.TemporaryFile(dir=prefix.parent)) for _ in "ld")
        writer = TokenWriter(stack.enter_context(ids_path.open("wb")), lens, docs, tokenizer)
        yield writer
        writer.finish(index_path)


def _write_header(file: IO[bytes], dtype: np.dtype[Any], count: int) -> None:
    header = {"descr": dtype.str, "fortran_order": False, "shape": (count,)}
    np.lib.format.write_array_header_1_0(file, header)
