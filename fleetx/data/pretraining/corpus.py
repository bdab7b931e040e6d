"""A path's tokens as one stream, whether it holds token files or text."""

import hashlib
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fleetx.common.console import log
from fleetx.common.errors import InputError, counted
from fleetx.common.urls import with_ending
from fleetx.config.data_section import DatasetConfig, Split, SplitName
from fleetx.data.cache import cached, content_hash
from fleetx.data.pretraining.documents import Document, builtin_documents
from fleetx.data.pretraining.preprocess import Counts, preprocess_documents, preprocess_files
from fleetx.data.pretraining.token_files import (
    FORMAT_VERSION,
    IDS_ENDING,
    INDEX_ENDING,
    MEGATRON_INDEX,
    TokenFile,
    is_token_file,
    open_token_file,
    spread_sample,
)
from fleetx.data.readers.downloads import local_copies
from fleetx.data.readers.finding import Found, choose_files, listing_of, rereadable
from fleetx.data.readers.formats import DOCUMENT_SUFFIXES, READING_VERSION, Reading, content_suffix
from fleetx.data.readers.stores import MissingError
from fleetx.data.tokenizers.base import Tokenizer

BUILTIN = "the built-in corpus"
_INDEXES = {IDS_ENDING: INDEX_ENDING, ".bin": MEGATRON_INDEX}  # by the endings of their ids


class Corpus:
    """Token files, end to end."""

    def __init__(self, name: str, files: list[TokenFile], origin: str) -> None:
        """`origin` describes the files that the user named."""
        self.name, self.files, self._origin = name, files, origin
        self._starts = [0, *accumulate(len(file.ids) for file in files)]
        # The shards of a format without documents are too coarse to stand in for them.
        self._has_documents = all(file.lengths is not None for file in files)

    def __len__(self) -> int:
        return self._starts[-1]

    def describe(self) -> str:
        count = sum(len(file.ends) for file in self.files)
        documents = counted(count, "document") if self._has_documents else ""
        return ", ".join(filter(None, [self._origin, documents, f"{len(self):,} tokens"]))

    def read(self, starts: Sequence[int], length: int) -> NDArray[np.int64]:
        """`length` tokens from each start, as rows. It opens each file once."""
        rows = np.empty((len(starts), length), np.int64)
        wanted: dict[int, list[tuple[int, int, NDArray[np.int64]]]] = defaultdict(list)  # by file
        for row, start in zip(rows, starts, strict=True):
            first, last = (bisect_right(self._starts, x) - 1 for x in (start, start + length - 1))
            for number in range(first, last + 1):
                origin, end = self._starts[number : number + 2]
                a, b = max(start, origin), min(start + length, end)
                wanted[number].append((a - origin, b - origin, row[a - start : b - start]))
        for number, spans in wanted.items():
            parts = self.files[number].ids.read(span[:2] for span in spans)
            for (_, _, target), part in zip(spans, parts, strict=True):
                target[:] = part
        return rows

    @cached_property
    def fingerprint(self) -> str:
        """Of a sample of each file. Runs from before there was a `checksum` know only this."""
        digest = hashlib.sha256()
        for file in self.files:
            digest.update(spread_sample(file.ids).astype("<i8").tobytes())
        return digest.hexdigest()[:12]

    @cached_property
    def checksum(self) -> str:
        """Of all tokens, and not of the files' names."""
        each = np.array([file.survey.checksum for file in self.files], "<u8")
        return hashlib.sha256(each.tobytes()).hexdigest()[:12]

    def require_ids_below(self, vocab_size: int) -> None:
        ids = np.concatenate([file.survey.extremes for file in self.files])
        if (outside := ids[(ids < 0) | (ids >= vocab_size)]).size:
            raise InputError(
                f"{self.name} holds the token id {outside.max()}, outside the model's "
                f"vocabulary of {vocab_size}; check Model.tokenizer and Model.vocab_size"
            )

    def has_borders_beyond(self, end_of_text: int) -> bool:
        """Whether an index ends a document where there is no such token."""
        return any((file.survey.last_ids != end_of_text).any() for file in self.files)

    def starts_of_documents(self, start: int, length: int) -> NDArray[np.int64]:
        """The places in a window at which an index starts a document."""
        first, last = np.searchsorted(self._document_ends, [start, start + length])
        return self._document_ends[first:last] - start

    def document_hashes(self, tokens: range) -> NDArray[np.uint64]:
        """Of the documents wholly among these tokens. A file without an index counts as one."""
        kept = []
        for file, origin in zip(self.files, self._starts, strict=False):
            ends, hashes = file.ends, file.survey.documents
            if not len(ends):
                ends, hashes = np.array([len(file.ids)]), np.array([file.survey.checksum], "u8")
            borders = origin + np.concatenate([[0], ends])
            kept.append(hashes[(borders[:-1] >= tokens.start) & (borders[1:] <= tokens.stop)])
        return np.concatenate(kept)

    @cached_property
    def _document_ends(self) -> NDArray[np.int64]:
        ends = [x.ends + at for x, at in zip(self.files, self._starts, strict=False)]
        return np.concatenate(ends)

    def split(self, shares: Sequence[Fraction]) -> list[range]:
        """Divides the tokens at documents' ends, or anywhere if a part would get no document."""
        lengths = [[len(f.ids)] if f.lengths is None else f.lengths for f in self.files]
        ends = np.cumsum(np.concatenate([[0], *lengths]), dtype=np.int64)
        documents = len(ends) - 1
        if self._has_documents and documents * min(filter(None, shares)) >= 1:
            bounds = [int(ends[int(share * documents)]) for share in accumulate(shares)]
        else:
            bounds = [int(share * len(self)) for share in accumulate(shares)]
        return [range(start, stop) for start, stop in pairwise([0, *bounds])]


def find_corpus(location: str, config: DatasetConfig, split: Split | SplitName) -> Found:
    """The files of `choose_corpus`, on this machine."""
    found = choose_corpus(location, config, split)
    indexes = {
        file: found.find(file.with_name(file.name.removesuffix(ids) + index))
        for file in found.files
        for ids, index in _INDEXES.items()
        if file.name.endswith(ids)
    }
    return replace(found, files=local_copies(found.files, indexes), validation=[])


def choose_corpus(location: str, config: DatasetConfig, split: Split | SplitName) -> Found:
    """Token files win over text, which is most likely their source.

    Their index, or the prefix of both, names them too.
    """
    for ids, index in _INDEXES.items():
        if found := _token_file(location, index, ids):
            return found
    try:
        return choose_files(location, DOCUMENT_SUFFIXES, Reading.of(config), split, is_token_file)
    except MissingError:
        if found := next(filter(None, (_token_file(location, "", x) for x in _INDEXES)), None):
            return found
        raise


def _token_file(location: str, ending: str, ids: str) -> Found | None:
    with suppress(MissingError):
        if (name := with_ending(location, ending, ids)) and (
            own := listing_of(name)
        ).kind == "file":
            return Found.of_file(location, own)
    return None


def is_text(found: Found | None) -> bool:
    """Whether the corpus has yet to be tokenized. None is the built-in corpus."""
    return found is None or not is_token_file(found.files[0])


def open_corpus(found: Found | None, config: DatasetConfig, tokenizer: Tokenizer | None) -> Corpus:
    """Only text needs the tokenizer."""
    if found and not is_text(found):
        files = [open_token_file(file, config.dtype) for file in found.files]
        return Corpus(found.name, files, found.describe())
    assert tokenizer, "the caller asks is_text first"
    name, origin = (found.name, found.describe()) if found else (BUILTIN, "")
    return Corpus(name, [_tokenized(name, found, Reading.of(config), tokenizer)], origin)


def _tokenized(name: str, found: Found | None, reading: Reading, tokenizer: Tokenizer) -> TokenFile:
    if found:
        files = [rereadable(file) for file in found.files]
        content = [repr(reading)]
        content += [f"{content_suffix(x)} {reading.includes(x)} {content_hash(x)}" for x in files]
    else:
        content = builtin_documents()

    def write(prefix: Path) -> None:
        if found:
            counts = Counts.total(preprocess_files(files, reading, tokenizer, prefix))
        else:
            counts = preprocess_documents((Document(name, [x]) for x in content), tokenizer, prefix)
        log.info(f"tokenized {name}: {counts}")

    key = [FORMAT_VERSION, READING_VERSION, tokenizer.checksum, content]
    return cached("tokens", key, f"to tokenize {name}", _open_if_whole, write)


def _open_if_whole(prefix: Path) -> TokenFile | None:
    """A failed read is passed on, since other jobs may be training on the file."""
    with suppress(InputError, FileNotFoundError):
        return open_token_file(Path(f"{prefix}{IDS_ENDING}"))
    return None
