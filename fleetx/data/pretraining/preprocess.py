"""Streams documents through a tokenizer into token files, on all cores and in flat memory."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from rich.progress import BarColumn, DownloadColumn, TimeRemainingColumn, TransferSpeedColumn

from fleetx.common.console import progress_bars
from fleetx.common.errors import InputError
from fleetx.common.machine import thread_count
from fleetx.common.text import BLOCK_CHARACTERS
from fleetx.data.pretraining.token_writer import TokenWriter, writing_tokens
from fleetx.data.readers.documents import Document, read_documents
from fleetx.data.tokenizers.base import Ids, Tokenizer

_BATCH_CHARACTERS_PER_CORE = 1 << 19
_CUT_CONTEXT = 128
_CUT_TRIES = 8
_MAX_UNBROKEN = 1 << 23  # characters, of which a tokenizer makes a hundred times as many bytes
_WORD_END = re.compile(r"(?<=\w)\W|(?<=\S)\s")

Piece = tuple[str, bool]  # some text, and whether its document ends with it


@dataclass
class Counts:
    documents: int = 0
    tokens: int = 0
    empty: int = 0

    def __str__(self) -> str:
        skipped = f", {self.empty:,} empty skipped" if self.empty else ""
        plural = "" if self.documents == 1 else "s"
        return f"{self.documents:,} document{plural}, {self.tokens:,} tokens{skipped}"


def preprocess_files(files: list[Path], field: str, tokenizer: Tokenizer, prefix: Path) -> Counts:
    columns = BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    with progress_bars("tokenizing", *columns) as bars:
        bar = bars.add_task("", total=sum(file.stat().st_size for file in files) or None)
        documents = (
            document
            for file in files
            for document in read_documents(file, field, lambda size: bars.advance(bar, size))
        )
        source = str(files[0]) if len(files) == 1 else f"{files[0]} and the other files"
        return preprocess_documents(documents, tokenizer, prefix, source)


def preprocess_documents(
    documents: Iterable[Document], tokenizer: Tokenizer, prefix: Path, source: str
) -> Counts:
    """Writes `<prefix>_ids.npy` and `<prefix>_idx.npz`, or nothing if it fails."""
    counts = Counts()
    with writing_tokens(prefix, tokenizer) as writer, ThreadPoolExecutor(2) as pool:
        # The library spreads a batch over the cores, while this thread reads and writes others.
        running: deque[tuple[list[Piece], Future[list[Ids]]]] = deque()
        for batch in _batches(_pieces(documents, tokenizer, counts)):
            running.append((batch, pool.submit(tokenizer.encode, [text for text, _ in batch])))
            if len(running) > 2:
                _write(writer, *running.popleft())
        for batch, future in running:
            _write(writer, batch, future)
        if not counts.documents:
            raise InputError(f"no text was found in {source}")
        counts.tokens = writer.token_count
    return counts


def _write(writer: TokenWriter, batch: list[Piece], future: Future[list[Ids]]) -> None:
    for (_, ends), ids in zip(batch, future.result(), strict=True):
        writer.extend(ids)
        if ends:
            writer.end_document()


def _batches(pieces: Iterator[Piece]) -> Iterator[list[Piece]]:
    limit = _BATCH_CHARACTERS_PER_CORE * thread_count()
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece[0]) + 64  # a short text costs more than its length
        if size >= limit:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _pieces(documents: Iterable[Document], tokenizer: Tokenizer, counts: Counts) -> Iterator[Piece]:
    for document in documents:
        held: list[str] = []
        has_text = False
        for block in document.blocks:
            if len(held) > _MAX_UNBROKEN // BLOCK_CHARACTERS:
                raise InputError(
                    f"{document.where}: has over {_MAX_UNBROKEN:,} characters in a row in which "
                    "no word ends, so this is not text"
                )
            cut = _safe_cut(block, tokenizer) if held and has_text else None
            has_text = has_text or bool(block.strip())
            if cut is None:
                held.append(block)
            else:
                yield "".join([*held, block[:cut]]), False
                held = [block[cut:]]
        if has_text:
            counts.documents += 1
            yield "".join(held), True
        else:
            counts.empty += 1


def _safe_cut(block: str, tokenizer: Tokenizer) -> int | None:
    """The end of a word at which the two sides tokenize as they do together, if one is found."""
    for match in islice(_WORD_END.finditer(block, _CUT_CONTEXT), _CUT_TRIES):
        cut = match.start()
        left, right = block[cut - _CUT_CONTEXT : cut], block[cut : cut + _CUT_CONTEXT]
        if len(right) == _CUT_CONTEXT:
            together, *apart = tokenizer.encode([left + right, left, right])
            if np.array_equal(together, np.concatenate(apart)):
                return cut
    return None
