"""Streams documents through a tokenizer into token files, on all cores and in flat memory."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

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
_WITHIN_UNSPACED = re.compile(r"(?<=([^\0-\x7f]))(?!\1)[^\0-\x7f]")  # as in Chinese


class Piece(NamedTuple):
    text: str
    ends_document: bool
    repeated: int = 0  # its first tokens, which the piece before it has too


class Cut(NamedTuple):
    """The next piece starts at `start`, and its tokens count from the place `end`."""

    end: int
    start: int
    repeated: int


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
            running.append((batch, pool.submit(tokenizer.encode, [piece.text for piece in batch])))
            if len(running) > 2:
                _write(writer, *running.popleft())
        for batch, future in running:
            _write(writer, batch, future)
        if not counts.documents:
            raise InputError(f"no text was found in {source}")
        counts.tokens = writer.token_count
    return counts


def _write(writer: TokenWriter, batch: list[Piece], future: Future[list[Ids]]) -> None:
    for piece, ids in zip(batch, future.result(), strict=True):
        writer.extend(ids[piece.repeated :])
        if piece.ends_document:
            writer.end_document()


def _batches(pieces: Iterator[Piece]) -> Iterator[list[Piece]]:
    limit = _BATCH_CHARACTERS_PER_CORE * thread_count()
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text) + 64  # a short text costs more than its length
        if size >= limit:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _pieces(documents: Iterable[Document], tokenizer: Tokenizer, counts: Counts) -> Iterator[Piece]:
    for document in documents:
        held: list[str] = []
        has_text, repeated = False, 0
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
                yield Piece("".join([*held, block[: cut.end]]), False, repeated)
                held, repeated = [block[cut.start :]], cut.repeated
        if has_text:
            counts.documents += 1
            yield Piece("".join(held), True, repeated)
        else:
            counts.empty += 1


def _safe_cut(block: str, tokenizer: Tokenizer) -> Cut | None:
    """A place that no token spans, if one is found."""
    patterns = _WORD_END, _WITHIN_UNSPACED
    for match in chain(*(islice(x.finditer(block, _CUT_CONTEXT), _CUT_TRIES) for x in patterns)):
        at = match.start()
        left, right = block[at - _CUT_CONTEXT : at], block[at : at + _CUT_CONTEXT]
        if len(right) < _CUT_CONTEXT:
            continue
        together, first, second = tokenizer.encode([left + right, left, right])
        if not np.array_equal(together[: len(first)], first):
            continue
        if np.array_equal(together[len(first) :], second):
            return Cut(at, at, 0)
        # This tokenizer marks the start of a text, so the next piece begins a little earlier.
        return Cut(at, at - _CUT_CONTEXT, len(first))
    return None
