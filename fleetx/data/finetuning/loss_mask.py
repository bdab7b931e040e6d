"""From texts to examples: which tokens get a loss, and what `max_seq_len` leaves of them."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, islice, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetx.common.arithmetic import shared_length
from fleetx.common.console import log
from fleetx.common.errors import InputError, counted
from fleetx.data.finetuning.packing import Example, NoExamplesError
from fleetx.data.readers.chats import Chat, Message
from fleetx.data.tokenizers.base import Ids, Tokenizer
from fleetx.data.tokenizers.chat_renderer import any_of
from fleetx.data.tokenizers.chat_template import ChatTemplate

Mask = NDArray[np.bool_]  # for each token, whether it is a target

_CONTEXT = 8  # tokens; how one is spelt may depend on those before it
# Stands for the space that ends a generation prompt. No text has half a character.
_LAST_SPACE = "\ud800"


class MarkedText(NamedTuple):
    text: str
    spans: list[tuple[int, int]]  # of the characters to learn
    is_rendered: bool = True  # else it lacks BOS and end-of-text, of which the latter is learnt
    beyond: float = 0  # the chat's answers that start beyond the length, per answer rendered


def completed(prompt: str, response: str) -> MarkedText:
    return MarkedText(prompt + response, [(len(prompt), len(prompt + response))], False)


def tokenized(texts: Sequence[MarkedText], template: ChatTemplate) -> Iterator[Example]:
    """With the tokens of the whole text, as in inference. One that straddles the start of an answer
    is a target. But a space that ends a generation prompt stays apart from the answer."""
    tokenizer, chats = template.tokenizer, [x for x in texts if x.is_rendered]
    if chats and template.generation_prompt.endswith(" "):
        chats = [*map(_parted, chats)]
    separators = _separators(template) if chats else any_of([])
    rendered = _masked(chats, partial(_encode_in_parts, template), separators)
    plain = _masked([x for x in texts if not x.is_rendered], tokenizer.encode, any_of([]))
    for text in texts:
        tokens, mask = next(rendered) if text.is_rendered else _framed(*next(plain), tokenizer)
        if mask[0]:  # an empty prompt is a token, as in generation
            tokens, mask = np.insert(tokens, 0, tokenizer.start_of_text), np.insert(mask, 0, False)
        yield Example.predicting(tokens, np.flatnonzero(mask[1:]))


def shown(example: Example, length: int, tokenizer: Tokenizer) -> str:
    """The text as far as that length reaches, with the targets in double brackets."""
    tokens = example.tokens[: length + 1]
    mask, parts = np.isin(np.arange(len(tokens)), example.scored + 1), []
    for start, end in pairwise([0, *np.flatnonzero(np.diff(mask)) + 1, len(tokens)]):
        context = max(0, start - _CONTEXT)
        before, whole = (tokenizer.spelled(tokens[context:x].tolist()) for x in (start, end))
        part = whole[len(before) :]
        parts.append(f"[[{part}]]" if mask[start] else part)
    return "".join(parts)


def said_length(message: Message) -> int:
    """In characters, roughly."""
    return sum(len(str(value)) for value in message.values())


class Truncation:
    """Cuts samples to a length, counts what that costs, and refuses a set that would lose most."""

    def __init__(self, template: ChatTemplate, length: int, unit: str) -> None:
        self._template, self.length, self._unit = template, length, unit
        self.total = self._cut = self._left_out = self._ties = 0  # samples
        self.targets = 0.0  # with an estimate for the answers that were never tokenized
        self._kept_targets = 0
        self._needed = 0  # tokens
        self._longest: tuple[int, Chat | None] = 0, None  # of the chats not rendered to their end

    def cut(self, sample: list[Example]) -> list[Example]:
        """Empty if an example keeps no target, or if a pair's answers are equal once cut."""
        kept = [cut for example in sample if (cut := example.cut(self.length))]
        targets = sum(len(example.scored) for example in sample)
        self.total += 1
        self.targets += targets
        self._needed = max(self._needed, *(len(example.tokens) - 1 for example in sample))
        if len(kept) < len(sample):
            self._left_out += 1
            return []
        if len(kept) == 2 and all(map(np.array_equal, *kept)):
            self._ties += 1
            return []
        self._kept_targets += (kept_targets := sum(len(example.scored) for example in kept))
        if kept_targets < targets:
            self._cut += 1
        return kept

    def lose_end(self, chat: Chat, examples: int) -> None:
        """Of a chat, which would have made so many more. A refusal measures the longest chat."""
        self.total += examples
        self._left_out += examples
        if (size := sum(map(said_length, chat.messages))) > self._longest[0]:
            self._longest = size, chat

    def report(self, name: str, is_allowed: bool) -> None:
        costs = [
            f"cuts {self._cut:,} short" if self._cut else "",
            f"leaves out {self._left_out:,} whose prompt alone is longer" if self._left_out else "",
            f"leaves out {self._ties:,} whose answers are equal up to there" if self._ties else "",
        ]
        if not any(costs):
            return
        lost = 1 - self._kept_targets / self.targets
        what = (
            f"{name}: of {counted(self.total, self._unit)}, max_seq_len {self.length} "
            f"{', and '.join(filter(None, costs))}, which loses {lost:.0%} of the targets"
        )
        if lost > 0.5 and not (is_allowed and self._kept_targets):
            way_out = ", or set dataset.allow_truncation to go on with the rest" if lost < 1 else ""
            error = InputError if self._kept_targets else NoExamplesError
            raise error(f"{what}; raise dataset.max_seq_len to {self._measured()}{way_out}")
        log.warning(what)

    def _measured(self) -> int:
        """The length of the longest sample."""
        chat = self._longest[1]
        text = (chat and self._template.try_render(chat)) or ""
        return max(self._needed, len(self._template.encode([text])[0]))


def _separators(template: ChatTemplate) -> re.Pattern[str]:
    """The end tokens at which the tokenizer splits a text, whatever stands beside them."""
    ends = template.end_tokens.items()
    return any_of(x for x, number in ends if number in template.encode([f"a{x}a"])[0][1:-1])


def _parted(marked: MarkedText) -> MarkedText:
    """After `Assistant: `, the model is given the space, so its answer cannot start with that."""
    text = marked.text
    spaces = [start - 1 for start, _ in marked.spans if text[start - 1 : start] == " "]
    parts = (text[space + 1 : end] for space, end in pairwise([-1, *spaces, len(text)]))
    return marked._replace(text=_LAST_SPACE.join(parts)) if spaces else marked


def _encode_in_parts(template: ChatTemplate, texts: list[str]) -> list[Ids]:
    """No token reaches beyond a _LAST_SPACE."""
    if not any(_LAST_SPACE in text for text in texts):
        return template.encode(texts)
    split = [text.replace(_LAST_SPACE, f" {_LAST_SPACE}").split(_LAST_SPACE) for text in texts]
    later = [part for parts in split for part in parts[1:]]
    # A line break before a part keeps the tokenizer from treating it as the start of a text.
    line_break, *encoded = template.encode(["\n", *(f"\n{part}" for part in later)])
    rest = (
        ids[len(line_break) :]
        if shared_length(line_break, ids) == len(line_break)
        else template.encode([part])[0]
        for part, ids in zip(later, encoded, strict=True)
    )
    firsts = zip(template.encode([parts[0] for parts in split]), split, strict=True)
    return [np.concatenate([ids, *islice(rest, len(parts) - 1)]) for ids, parts in firsts]


class _Pieces:
    """A text, in pieces that reach from one separator to the next and include both."""

    def __init__(self, marked: MarkedText, separators: re.Pattern[str]) -> None:
        text, found = marked.text, [match.span() for match in separators.finditer(marked.text)]
        starts, ends = [0, *(start for start, _ in found)], [end for _, end in found]
        self.texts = [text[a:b] for a, b in zip(starts, [*ends, len(text)], strict=True)]
        cuts = [(cut, bisect_right(ends, cut)) for span in marked.spans for cut in span]
        # For each border of a span, the number of its piece and the piece up to there
        self.beginnings = [(number, text[starts[number] : cut]) for cut, number in cuts]

    def masked(self, encoded: dict[str, Ids]) -> tuple[Ids, Mask]:
        """A border lies where the tokens of the text up to there part from the whole text's."""
        pieces = [encoded[text] for text in self.texts]
        tokens = np.concatenate([pieces[0], *(piece[1:] for piece in pieces[1:])])
        starts = [0, *accumulate(len(piece) - 1 for piece in pieces)]
        borders = [starts[n] + shared_length(encoded[x], pieces[n]) for n, x in self.beginnings]
        mask = np.zeros(len(tokens), bool)
        for start, end in zip(borders[::2], borders[1::2], strict=True):
            mask[start:end] = True
        return tokens, mask


def _masked(
    texts: list[MarkedText], encode: Callable[[list[str]], list[Ids]], separators: re.Pattern[str]
) -> Iterator[tuple[Ids, Mask]]:
    """Each piece is encoded once, however many borders follow it and however many texts have it."""
    split = [_Pieces(text, separators) for text in texts]
    distinct = {piece for x in split for piece in x.texts}
    distinct |= {beginning for x in split for _, beginning in x.beginnings}
    encoded = dict(zip(listed := list(distinct), encode(listed), strict=True))
    return (pieces.masked(encoded) for pieces in split)


def _framed(ids: Ids, mask: Mask, tokenizer: Tokenizer) -> tuple[Ids, Mask]:
    tokens, end = tokenizer.with_prefix(ids), tokenizer.end_of_text
    mask = np.concatenate([np.zeros(len(tokens) - len(ids), bool), mask])
    if mask[-1:].any() and tokens[-1] == end:  # the response spelt it out
        return tokens, mask
    return np.append(tokens, np.int32(end)), np.append(mask, True)
