"""The protocols of sliding-window perplexity and of LAMBADA."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fleetx.common.errors import InputError
from fleetx.data.readers.fields import text_field
from fleetx.data.readers.records import read_records
from fleetx.data.tokenizers.base import Ids, Tokenizer


class Passage(NamedTuple):
    """Tokens of which the last `targets` are scored, each given all before it."""

    tokens: Ids
    targets: int


def sliding_windows(tokens: Ids, length: int, stride: int) -> list[Passage]:
    """Each token but the first is a target once, in the first window that reaches it."""
    windows, start, reached = [], 0, 1
    while reached < len(tokens):
        stop = min(start + length + 1, len(tokens))
        windows.append(Passage(tokens[start:stop], stop - reached))
        start, reached = start + stride, stop
    return windows


def count_words(text: str) -> int:
    return text.strip().count(" ") + 1


def is_wikitext(text: str) -> bool:
    """Whether it has WikiText's headings or marks, and mostly a space before punctuation."""
    has_marks = re.search(r"^ ?= .* = ?$| @[-,.]@ ", text, re.MULTILINE)
    loose, attached = (len(re.findall(rf"{before}[,.](?!\S)", text)) for before in (" ", r"\w"))
    return bool(has_marks) and loose >= attached


def detokenize_wikitext(text: str) -> str:
    """Undoes the spaces and marks that WikiText puts around punctuation."""
    text = text.replace("s '", "s'")
    for mark in "-,.":
        text = text.replace(f" @{mark}@ ", mark)
    for mark in ":;.!?,":
        text = text.replace(f" {mark} ", f"{mark} ")
    for opening, closing in ("()", "[]", "{}", '""', "''"):
        text = _tighten(text, opening, closing)
    for count in (4, 3, 2):
        text = text.replace(" ".join("=" * count), "=" * count)
    for old, new in ((" ° ", "°"), (" \n", "\n"), ("\n ", "\n"), (" N ", " 1 "), (" 's", "'s")):
        text = text.replace(old, new)
    return text


def _tighten(text: str, opening: str, closing: str) -> str:
    pair = re.compile(f"{re.escape(opening)}(.*?){re.escape(closing)}", re.DOTALL)
    end = text.rfind(closing) + 1  # beyond it, each opening mark would search to the end in vain
    return pair.sub(lambda match: opening + match[1].strip() + closing, text[:end]) + text[end:]


def lambada_passages(path: Path, tokenizer: Tokenizer, length: int) -> list[Passage]:
    """The target is each text's last word. A context that is too long loses its beginning."""
    passages = []
    for where, record in read_records(path, ["text"]):
        parts = text_field(record, "text", where).strip().rsplit(maxsplit=1)
        if len(parts) < 2:
            raise InputError(f"{where}: the text needs a last word, and some before it")
        context, target, whole = tokenizer.encode([parts[0], f" {parts[1]}", " ".join(parts)])
        if np.array_equal(whole[: len(context)], context):  # alone, a word may gain a second space
            target = whole[len(context) :]
        context = tokenizer.with_prefix(context)
        if not 0 < len(target) <= length or not len(context):
            raise InputError(
                f"{where}: the last word has {len(target)} tokens, and the context "
                f"{len(context)}, which a window of {length} cannot score"
            )
        passages.append(Passage(np.concatenate([context, target])[-length - 1 :], len(target)))
    if not passages:
        raise InputError(f"{path} holds no example")
    return passages
