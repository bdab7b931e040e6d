"""Finds the tokens that the model is to say. A text is always tokenized whole, as in inference."""

from collections.abc import Callable, Iterator, Sequence
from os.path import commonprefix
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetx.common.arithmetic import shared_length
from fleetx.common.errors import InputError
from fleetx.common.heartbeat import heartbeat
from fleetx.data.finetuning.packing import Example
from fleetx.data.readers.chats import Chat, Message
from fleetx.data.tokenizers.base import Ids, Tokenizer
from fleetx.data.tokenizers.chat_template import ADVICE, MARK, ChatTemplate

MASKS = "weight", "train", "loss_mask"  # a message's fields that turn its loss off
_BATCH = 256  # texts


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
        return Example(self.tokens[: scored[-1] + 1], scored, self.tokens[scored + 1])

    def is_cut_by(self, length: int) -> bool:
        return bool(self.is_target[length + 1 :].any())


def completed(prompt: str, response: str) -> MarkedText:
    return MarkedText(prompt + response, [(len(prompt), len(prompt + response))], False)


def says_something(message: Message) -> bool:
    return bool(message["content"].strip() or "tool_calls" in message)


def trained_turns(chat: Chat, first: int) -> list[int]:
    """The assistant's messages from number `first` on, but for those that are masked or empty."""
    numbers = []
    for number, message in list(enumerate(chat.messages))[first:]:
        if (weight := next((message[x] for x in MASKS if x in message), 1)) not in (0, 1):
            raise InputError(f"{chat.where}: a message's weight is {weight!r}; use 0 or 1")
        if message["role"] == "assistant" and weight and says_something(message):
            numbers.append(number)
    return numbers


def marked_chats(template: ChatTemplate, chat: Chat, turns: Sequence[int]) -> list[MarkedText]:
    """Usually one text. But a template may rewrite a turn once others follow, as to drop its
    reasoning. That turn then gets a text of its own, so it is learnt as it is generated."""
    marked: list[MarkedText] = []
    for number in reversed(turns):
        so_far = chat.with_messages(chat.messages[: number + 1])
        text = template.render(so_far) if marked else template.render_whole(so_far)
        start, end = answer_in(template, so_far, text)
        if marked and marked[0].text.startswith(text[:end]):
            marked[0].spans.insert(0, (start, end))
        else:
            marked.insert(0, MarkedText(text[:end], [(start, end)]))
    return marked


def answer_in(template: ChatTemplate, chat: Chat, text: str) -> tuple[int, int]:
    """Where the last message lies in the chat's rendering, with the token that ends it."""
    earlier = chat.messages[:-1]
    other = template.render(chat.with_messages([*earlier, {"role": "assistant", "content": MARK}]))
    prompt = template.render(chat.with_messages(earlier), True) if earlier else MARK
    # Some templates prompt with more than they later keep, such as an opening <think>.
    start = len(prompt if text.startswith(prompt) else commonprefix([text, other]))
    closing = commonprefix([text[::-1], other[::-1]])
    if (end := template.end_of_turn(text, max(start, len(text) - len(closing)))) is None:
        raise InputError(
            f"{chat.where}: the chat template puts no end token after message "
            f"{len(chat.messages)}, so the model would never learn to stop there; {ADVICE}"
        )
    return start, end


def tokenized(texts: Sequence[MarkedText], template: ChatTemplate) -> Iterator[MarkedTokens]:
    """A token that straddles the start of an answer is a target."""
    tokenizer = template.tokenizer
    for first in range(0, len(texts), _BATCH):
        batch = texts[first : first + _BATCH]
        rendered = _with_beginnings([x for x in batch if x.is_rendered], template.encode)
        plain = _with_beginnings([x for x in batch if not x.is_rendered], tokenizer.encode)
        for text in batch:
            marked = next(rendered) if text.is_rendered else _framed(next(plain), tokenizer)
            if marked.is_target[0]:  # an empty prompt is the end-of-text token, as in generation
                tokens = np.insert(marked.tokens, 0, tokenizer.end_of_text)
                marked = MarkedTokens(tokens, np.insert(marked.is_target, 0, False))
            yield marked
        heartbeat.beat()


def shown(marked: MarkedTokens, tokenizer: Tokenizer) -> str:
    """The text, with the targets in double brackets."""
    borders = [*np.flatnonzero(np.diff(marked.is_target)) + 1, len(marked.tokens)]
    text, done = "", 0
    for border in borders:
        whole = tokenizer.spelled(marked.tokens[:border].tolist())
        text += f"[[{whole[done:]}]]" if marked.is_target[border - 1] else whole[done:]
        done = len(whole)
    return text


def _with_beginnings(
    texts: list[MarkedText], encode: Callable[[list[str]], list[Ids]]
) -> Iterator[MarkedTokens]:
    """A border lies where the tokens of the text up to there part from the whole text's."""
    cuts = [sorted({len(x.text), *(cut for span in x.spans for cut in span)}) for x in texts]
    encoded = iter(
        encode([x.text[:cut] for x, own in zip(texts, cuts, strict=True) for cut in own])
    )
    for text, own in zip(texts, cuts, strict=True):
        beginnings = {cut: next(encoded) for cut in own}
        tokens = beginnings[len(text.text)]
        is_target = np.zeros(len(tokens), bool)
        for span in text.spans:
            is_target[slice(*(shared_length(beginnings[cut], tokens) for cut in span))] = True
        yield MarkedTokens(tokens, is_target)


def _framed(marked: MarkedTokens, tokenizer: Tokenizer) -> MarkedTokens:
    tokens, end = tokenizer.with_prefix(marked.tokens), tokenizer.end_of_text
    is_target = np.concatenate([np.zeros(len(tokens) - len(marked.tokens), bool), marked.is_target])
    if is_target[-1:].any() and tokens[-1] == end:  # the response spelt it out
        return MarkedTokens(tokens, is_target)
    return MarkedTokens(np.append(tokens, np.int32(end)), np.append(is_target, True))
