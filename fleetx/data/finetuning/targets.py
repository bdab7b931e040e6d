"""Finds the tokens that the model is to say. They are those of the whole text, as in inference."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetx.common.arithmetic import shared_length
from fleetx.data.finetuning.packing import Example
from fleetx.data.tokenizers.base import Ids, Tokenizer
from fleetx.data.tokenizers.chat_template import ChatTemplate, any_of

_CONTEXT = 8  # tokens; how one is spelt may depend on those before it


class MarkedText(NamedTuple):
    text: str
    spans: list[tuple[int, int]]  # of the characters to learn
    is_rendered: bool = True  # else it lacks BOS and end-of-text, of which the latter is learnt


class MarkedTokens(NamedTuple):
    tokens: Ids
    is_target: NDArray[np.bool_]

    def example(self, length: int) -> Example | None:
        """Of at most `length` inputs; None if those predict no target."""
        scored = np.flatnonzero(self.is_target[1 : length + 1]).astype(np.int32)
        if not len(scored):
            return None
        tokens = self.tokens[: scored[-1] + 1].copy()  # a view would keep what is cut in memory
        return Example(tokens, scored, self.tokens[scored + 1])

    def cut(self, length: int) -> "MarkedTokens":
        return MarkedTokens(self.tokens[: length + 1], self.is_target[: length + 1])


def completed(prompt: str, response: str) -> MarkedText:
    return MarkedText(prompt + response, [(len(prompt), len(prompt + response))], False)


def tokenized(texts: Sequence[MarkedText], template: ChatTemplate) -> Iterator[MarkedTokens]:
    """A token that straddles the start of an answer is a target."""
    tokenizer, chats = template.tokenizer, [x for x in texts if x.is_rendered]
    rendered = _marked(chats, template.encode, _separators(template) if chats else any_of([]))
    plain = _marked([x for x in texts if not x.is_rendered], tokenizer.encode, any_of([]))
    for text in texts:
        marked = next(rendered) if text.is_rendered else _framed(next(plain), tokenizer)
        if marked.is_target[0]:  # an empty prompt is a token, as in generation
            tokens = np.insert(marked.tokens, 0, tokenizer.start_of_text)
            marked = MarkedTokens(tokens, np.insert(marked.is_target, 0, False))
        yield marked


def shown(marked: MarkedTokens, tokenizer: Tokenizer) -> str:
    """The text, with the targets in double brackets."""
    borders = [0, *np.flatnonzero(np.diff(marked.is_target)) + 1, len(marked.tokens)]
    parts = []
    for start, end in pairwise(borders):
        context = max(0, start - _CONTEXT)
        before, whole = (tokenizer.spelled(marked.tokens[context:x].tolist()) for x in (start, end))
        part = whole[len(before) :]
        parts.append(f"[[{part}]]" if marked.is_target[start] else part)
    return "".join(parts)


def _separators(template: ChatTemplate) -> re.Pattern[str]:
    """The end tokens at which the tokenizer splits a text, whatever stands beside them."""
    ends = template.end_tokens.items()
    return any_of(x for x, number in ends if number in template.encode([f"a{x}a"])[0][1:-1])


class _Pieces:
    """A text, in pieces that reach from one separator to the next and include both."""

    def __init__(self, marked: MarkedText, separators: re.Pattern[str]) -> None:
        text, found = marked.text, [match.span() for match in separators.finditer(marked.text)]
        starts, ends = [0, *(start for start, _ in found)], [end for _, end in found]
        self.texts = [text[a:b] for a, b in zip(starts, [*ends, len(text)], strict=True)]
        cuts = [(cut, bisect_right(ends, cut)) for span in marked.spans for cut in span]
        # For each border of a span, the number of its piece and the piece up to there
        self.beginnings = [(number, text[starts[number] : cut]) for cut, number in cuts]

    def marked(self, encoded: dict[str, Ids]) -> MarkedTokens:
        """A border lies where the tokens of the text up to there part from the whole text's."""
        pieces = [encoded[text] for text in self.texts]
        tokens = np.concatenate([pieces[0], *(piece[1:] for piece in pieces[1:])])
        starts = [0, *accumulate(len(piece) - 1 for piece in pieces)]
        borders = [starts[n] + shared_length(encoded[x], pieces[n]) for n, x in self.beginnings]
        is_target = np.zeros(len(tokens), bool)
        for start, end in zip(borders[::2], borders[1::2], strict=True):
            is_target[start:end] = True
        return MarkedTokens(tokens, is_target)


def _marked(
    texts: list[MarkedText], encode: Callable[[list[str]], list[Ids]], separators: re.Pattern[str]
) -> Iterator[MarkedTokens]:
    """Each piece is encoded once, however many borders follow it and however many texts have it."""
    split = [_Pieces(text, separators) for text in texts]
    distinct = {piece for x in split for piece in x.texts}
    distinct |= {beginning for x in split for _, beginning in x.beginnings}
    encoded = dict(zip(listed := list(distinct), encode(listed), strict=True))
    return (pieces.marked(encoded) for pieces in split)


def _framed(marked: MarkedTokens, tokenizer: Tokenizer) -> MarkedTokens:
    tokens, end = tokenizer.with_prefix(marked.tokens), tokenizer.end_of_text
    is_target = np.concatenate([np.zeros(len(tokens) - len(marked.tokens), bool), marked.is_target])
    if is_target[-1:].any() and tokens[-1] == end:  # the response spelt it out
        return MarkedTokens(tokens, is_target)
    return MarkedTokens(np.append(tokens, np.int32(end)), np.append(is_target, True))
