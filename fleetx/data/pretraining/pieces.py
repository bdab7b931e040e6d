"""Cuts a document of any length into pieces that tokenize as the whole text would."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from fleetx.common.errors import InputError
from fleetx.data.readers.documents import Document
from fleetx.data.tokenizers.base import Tokenizer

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


def pieces_of(document: Document, tokenizer: Tokenizer) -> Iterator[Piece]:
    """An empty document has none."""
    held: list[str] = []
    has_text, repeated = False, 0
    for block in document.blocks:
        if sum(map(len, held)) > _MAX_UNBROKEN:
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
        yield Piece("".join(held), True, repeated)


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
