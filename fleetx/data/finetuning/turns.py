"""Which turns of a chat are learnt, and the texts that hold them."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from os.path import commonprefix
from typing import NamedTuple

from fleetx.common.errors import InputError
from fleetx.common.heartbeat import heartbeat
from fleetx.data.finetuning.generated import Answer, Answers
from fleetx.data.finetuning.targets import MarkedText
from fleetx.data.readers.chats import Chat, Message
from fleetx.data.tokenizers.chat_template import QUESTION, ChatTemplate

MASKS = "weight", "train", "loss_mask"  # a message's fields that turn its loss off
_SHORT_CHAT = 9  # messages, which are as quickly rendered whole
_SLACK = 32  # tokens at the end of a prompt that a later one may lack


def says_something(message: Message) -> bool:
    return bool(str(message["content"]).strip() or "tool_calls" in message)


def trained_turns(chat: Chat, first: int) -> list[int]:
    """The assistant's messages from number `first` on, but for those that are masked or empty."""
    numbers = []
    for number, message in list(enumerate(chat.messages))[first:]:
        if (weight := next((message[x] for x in MASKS if x in message), 1)) not in (0, 1):
            raise InputError(f"{chat.where}: a message's weight is {weight!r}; use 0 or 1")
        if message["role"] == "assistant" and weight and says_something(message):
            numbers.append(number)
    return numbers


class MarkedChat(NamedTuple):
    texts: list[MarkedText]
    turns: Sequence[int]  # those that the texts hold; the others start beyond the length
    unused: set[str]  # fields with reasoning


def marked_chat(answers: Answers, chat: Chat, turns: Sequence[int], length: int) -> MarkedChat:
    """Usually one text. But a template may rewrite a turn once others follow, as to drop its
    reasoning. That turn then gets a text of its own, so it is learnt as it is generated."""
    try:
        marked = _joined(
            answers.template, chat, turns, _from_excerpts(answers, chat, turns), length
        )
        last = marked.turns[-1]
        is_right = last < _SHORT_CHAT or (
            marked.texts[-1].text == _text_of(answers.answer(chat, last, last + 1))
        )
    except InputError:
        is_right = False
    if not is_right:  # the template counts the turns, say, or the error must name the message
        whole = (answers.answer(chat, number, number + 1) for number in turns)
        marked = _joined(answers.template, chat, turns, whole, length)
    if last := marked.turns[-1]:
        answers.template.require_whole(chat.with_messages(chat.messages[:last]), True)
    return marked


def _from_excerpts(answers: Answers, chat: Chat, turns: Sequence[int]) -> Iterator[Answer]:
    """Rendering all of the chat for each answer would take quadratic time. An excerpt shows as
    well how the prompt changes from one answer to the next: the first question, then the latest."""
    messages, prompt = chat.messages, ""
    head = next((n + 1 for n, x in enumerate(messages) if x["role"] == "user"), 0)
    for previous, number in pairwise([0, *turns]):
        is_long = previous and number >= _SHORT_CHAT
        start = max(head, _excerpt_start(chat, previous, number) if is_long else 0)
        excerpt = messages[:head] + messages[start : _next_answer(chat, number) + 1]
        own, gap = chat.with_messages(excerpt), start - head
        answer = answers.answer(own, number - gap, number - gap + 1)
        if is_long:
            before = answers.prompt(own, previous - gap)
            kept = len(commonprefix([before, answer.prompt]))
            prompt = prompt.removesuffix(before[kept:]) + answer.prompt[kept:]
        else:
            prompt = answer.prompt
        yield answer._replace(prompt=prompt)


def _excerpt_start(chat: Chat, previous: int, number: int) -> int:
    """An answer that lies before all that may change from one answer's prompt to the next's."""
    start = previous
    if any(message["role"] == "user" for message in chat.messages[start:number]):
        start = _last_before(chat, start, "user")  # a new question rewrites all since the last
    return _last_before(chat, start, "assistant")


def _last_before(chat: Chat, number: int, role: str) -> int:
    return next((n for n in range(number - 1, 0, -1) if chat.messages[n]["role"] == role), 0)


def _next_answer(chat: Chat, number: int) -> int:
    later = range(number + 1, len(chat.messages))
    return next((n for n in later if chat.messages[n]["role"] == "assistant"), len(chat.messages))


def _text_of(answer: Answer) -> str:
    return answer.prompt + answer.said[: answer.end]


def _joined(
    template: ChatTemplate, chat: Chat, turns: Sequence[int], found: Iterable[Answer], length: int
) -> MarkedChat:
    """Stops once the prompts are longer than `length` tokens for good."""
    texts: list[MarkedText] = []
    unused: set[str] = set()
    last_question, limit, count = _last_before(chat, turns[-1], "user"), 2 * length, 0
    for count, (number, answer) in enumerate(zip(turns, found, strict=True), 1):
        text = _text_of(answer)
        spans = texts.pop().spans if texts and text.startswith(texts[-1].text) else []
        spans.append((len(answer.prompt), len(text)))
        texts.append(MarkedText(text, spans))
        unused |= {answer.unused} if answer.unused else set()
        if len(answer.prompt) > limit and count < len(turns):
            shortest = answer.prompt
            if number < last_question and chat.messages[number - 1]["role"] != "user":
                # The next question may drop the reasoning of the tool calls so far.
                asked = chat.with_messages([*chat.messages[: number + 1], QUESTION])
                shortest = template.try_render(asked, True) or shortest
            tokens = len(template.encode([shortest])[0])
            if tokens > length + _SLACK:
                break
            limit = len(answer.prompt) * (length + _SLACK) * 5 // (4 * max(tokens, 1))
        heartbeat.beat()
    return MarkedChat(texts, turns[:count], unused)
