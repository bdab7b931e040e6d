"""A corpus's documents, and the chunks in which one of any length goes to the tokenizer."""

import re
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np

from fleetx.common.errors import InputError
from fleetx.common.hashing import key_of
from fleetx.common.text import BLOCK_CHARACTERS, without_binary, without_empty_end
from fleetx.data.readers.delimited import Columns
from fleetx.data.readers.fields import text_field
from fleetx.data.readers.formats import FORMATS, GUESSED, Reading, content_suffix
from fleetx.data.readers.records import open_data
from fleetx.data.tokenizers.base import Tokenizer

_FIELD_HINT = "; name the right one with --text-field or dataset.text_field"
_CUT_CONTEXT = 128
_CUT_TRIES = 8
_MAX_UNBROKEN = 1 << 23  # characters, of which a tokenizer makes a hundred times as many bytes
_WORD_END = re.compile(r"(?<=\w)\W|(?<=\S)\s")
_WITHIN_UNSPACED = re.compile(r"(?<=([^\0-\x7f]))(?!\1)[^\0-\x7f]")  # as in Chinese


class Document(NamedTuple):
    where: str
    blocks: Iterable[str]  # so that a text of any size takes little memory


class Chunk(NamedTuple):
    text: str
    ends_document: bool
    repeated: int = 0  # its first tokens, which the chunk before it has too


def read_documents(
    path: Path, reading: Reading = GUESSED, on_bytes: Callable[[int], None] = lambda _: None
) -> Iterator[Document]:
    """A text file is one, and so is each record of another format, or blank line of JSON Lines.

    `on_bytes` is told how far the file is read.
    """
    field = reading.text_field
    columns = Columns([field], keeps_all=False, hint=_FIELD_HINT)
    with open_data(path, reading, columns, may_be_text=bool(reading.includes(path))) as file:
        if file.format == "text":
            blocks = without_empty_end(without_binary(path, file.blocks))
            yield Document(str(path), file.with_progress(blocks, on_bytes))
            return
        try:
            for where, record in file.with_progress(file.records(), on_bytes):
                text = "" if record is None else text_field(record, field, where, _FIELD_HINT)
                starts = range(0, len(text), BLOCK_CHARACTERS)
                yield Document(where, [text[start : start + BLOCK_CHARACTERS] for start in starts])
        except InputError as error:
            if FORMATS.get(content_suffix(path)) == "text":
                raise InputError(f"{error}. To read it as one text, rename it to .raw") from None
            if reading.include:  # it may have taken a source tree's package.json
                advice = f"To leave such files out, include '!*{path.suffix}'"
                raise InputError(f"{error}. {advice}") from None
            raise


def builtin_documents() -> list[str]:
    """A corpus that every Python has: its language reference and standard library."""
    named = dict(topics)
    for path in Path(sysconfig.get_path("stdlib")).glob("*.py"):
        if not path.name.startswith(("_sysconfigdata", "sitecustomize")):  # these vary by machine
            named[path.name] = path.read_text("utf-8", errors="replace")
    # Mixed, so that any split has both prose and code. Some topics repeat under two names.
    return list(dict.fromkeys(named[name] for name in sorted(named, key=key_of)))


def chunks_of(document: Document, tokenizer: Tokenizer) -> Iterator[Chunk]:
    """They tokenize as the whole text would. An empty document has none."""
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
            end, start, overlap = cut
            yield Chunk("".join([*held, block[:end]]), False, repeated)
            held, repeated = [block[start:]], overlap
    if has_text:
        yield Chunk("".join(held), True, repeated)


def _safe_cut(block: str, tokenizer: Tokenizer) -> tuple[int, int, int] | None:
    """A place that no token spans, the start of the next chunk, and the tokens between them."""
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
            return at, at, 0
        # This tokenizer marks the start of a text, so the next chunk begins a little earlier.
        return at, at - _CUT_CONTEXT, len(first)
    return None
