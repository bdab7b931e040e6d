"""An answer as the model would generate it: the generation prompt, and then all of the answer.

A template's rendering of a finished chat is often something else. It may lack an opening <think>
that the prompt has, drop the reasoning, or leave the end token to the next message.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice, pairwise
from os.path import commonprefix
from typing import Any, NamedTuple

from fleetx.common.errors import InputError
from fleetx.data.readers.chats import (
    END_THINK,
    REASONING,
    THINK,
    Chat,
    Message,
    reasoning_field,
    split_at_reasoning,
)
from fleetx.data.tokenizers.chat_renderer import MARK, QUESTION, THINKING_SWITCHES
from fleetx.data.tokenizers.chat_template import ADVICE, ChatTemplate, left_out
from fleetx.data.tokenizers.tagged_chat import TaggedChat

SHORT_CHAT = 9  # messages, which are as quickly rendered whole
_EMPTY_THOUGHT = re.compile(rf"\A\s*(?:{THINK})?\s*{END_THINK}")
_WORD = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|\S")  # a tag counts as one


class Answer(NamedTuple):
    prompt: str
    said: str  # the rest of the rendering
    end: int  # where in that the model stops
    unused: set[str]  # a field with reasoning, if the template has no place for that

    @property
    def text(self) -> str:
        return self.prompt + self.said[: self.end]


class _Draft(NamedTuple):
    prompt: str
    said: str
    unmet: str = ""  # the end of the prompt, if the finished chat has something else there

    def shows(self, message: Message) -> bool:
        """Its reasoning, which the rest of the answer may repeat."""
        before, _, after = self.said.rpartition(_final_text(message) or MARK)
        return _reasoning_of(message) in before + after

    def has_room_for(self, message: Message) -> bool:
        """Whether its reasoning is there, and the prompt has not closed that already."""
        return self.shows(message) and not self.unmet and not _is_closed(self.prompt)


def _reasoning_of(message: Message) -> str:
    if field := reasoning_field(message):
        return str(message[field]).strip()
    return _inline_reasoning(message)


def _inline_reasoning(message: Message) -> str:
    thought = split_at_reasoning(message["content"])[0]
    return thought.strip().removeprefix(THINK).removesuffix(END_THINK).strip()


def _final_text(message: Message) -> str:
    return split_at_reasoning(message["content"])[1].strip()


class AnswerRenderer:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template

    def switch_for(self, chat: Chat, answers: Iterable[Message]) -> Mapping[str, Any]:
        """The variable that lets the model reason, if these answers do and the row is silent."""
        if not any(map(_reasoning_of, answers)) or not self._switch:
            return {}
        return {} if self._switch.keys() & chat.variables.keys() else self._switch

    def prompt(self, chat: Chat, number: int) -> str:
        """What comes before that message."""
        earlier = chat.messages[:number]
        if earlier and (text := self.template.try_render(chat.with_messages(earlier), True)):
            return text
        # There is no generation prompt, so the answer starts where another would differ from it.
        blank = {"role": "assistant", "content": MARK}
        other = self.template.try_render(chat.with_messages([*earlier, blank])) or ""
        return commonprefix([self._text(chat, number + 1), other])

    def answer(self, chat: Chat, first: int, stop: int) -> Answer:
        """For the messages from number `first` to before `stop`, which is usually one."""
        message = chat.messages[first]
        draft = self._draft(chat, first, stop)
        if _reasoning_of(message) and self._switch is not None and not draft.has_room_for(message):
            raise InputError(
                f"{chat.where}: message {first + 1} has reasoning, but the chat template has that "
                "turned off; remove it, or change the row's chat_template_kwargs or system text"
            )
        if _inline_reasoning(message) not in draft.said:
            raise left_out(chat, f"the reasoning of message {first + 1}")
        self._require_whole(chat, first, stop, draft.said)
        said, end = self.template.with_end(draft.said, "tool_calls" in chat.messages[stop - 1])
        if end is None:
            raise InputError(
                f"{chat.where}: the chat template puts no end token after message {stop}, so the "
                f"model would never learn to stop there; {ADVICE}"
            )
        field = reasoning_field(message)
        unused = {field} if field and not draft.shows(message) else set()
        return Answer(draft.prompt, said, end, unused)

    def from_excerpts(self, chat: Chat, turns: Sequence[int]) -> Iterator[Answer]:
        """Rendering all of the chat for each answer would take quadratic time. An excerpt, of the
        first question and the latest, shows as well how the prompt changes between two answers."""
        messages, prompt = chat.messages, ""
        head = next((n + 1 for n, x in enumerate(messages) if x["role"] == "user"), 0)
        for previous, number in pairwise([0, *turns]):
            is_long = previous and number >= SHORT_CHAT
            start = max(head, _excerpt_start(chat, previous, number) if is_long else 0)
            excerpt = messages[:head] + messages[start : _next_answer(chat, number) + 1]
            own, gap = chat.with_messages(excerpt), start - head
            answer = self.answer(own, number - gap, number - gap + 1)
            if is_long:
                before = self.prompt(own, previous - gap)
                kept = len(commonprefix([before, answer.prompt]))
                prompt = prompt.removesuffix(before[kept:]) + answer.prompt[kept:]
            else:
                prompt = answer.prompt
            yield answer._replace(prompt=prompt)

    @cached_property
    def _switch(self) -> Mapping[str, Any] | None:
        """The variables under which an answer can have reasoning: none, mostly. None if never."""
        messages = [QUESTION, {"role": "assistant", "content": "Hi", REASONING[0]: "Hm"}]
        usual, enabled = (self.template.trial([QUESTION], **x) for x in ({}, THINKING_SWITCHES[0]))
        render = self.template.try_render
        # Some render any reasoning, although their usual prompt does not ask for it.
        is_off = usual and enabled and render(usual, True) != render(enabled, True)
        for switch in THINKING_SWITCHES if is_off else ({}, *THINKING_SWITCHES):
            if chat := self.template.trial(messages, **switch):
                stop = len(chat.messages)
                if self._draft(chat, stop - 1, stop).has_room_for(messages[-1]):
                    return switch
        return None

    def _draft(self, chat: Chat, first: int, stop: int) -> _Draft:
        """Reasoning stays as it is written if the template takes it so. Else it moves to the
        template's field, and failing that, fleetx puts it before the answer."""
        message, prompt = chat.messages[first], self.prompt(chat, first)
        draft, reasoning = self._after(prompt, chat, first, stop), _reasoning_of(message)
        if not reasoning:
            return self._without_thought(draft, chat, first, stop)
        thought, rest = split_at_reasoning(message["content"])
        is_doubled = draft.said.count(END_THINK) > max(thought.count(END_THINK), 1)
        if draft.has_room_for(message) and not is_doubled:
            is_reopened = draft.said.lstrip().startswith(THINK) and _is_open(prompt)
            return _with_thought(_Draft(prompt, ""), draft.said) if is_reopened else draft
        if self.template.dialect.moves_reasoning and not draft.shows(message):
            opening, closing = (markup for markup, tag in self.template.markup.items() if tag)
            return draft._replace(said=f"{opening}{reasoning}\n{closing}{draft.said}")
        if field := reasoning_field(message):
            thought, rest = f"{THINK}\n{reasoning}\n{END_THINK}", "\n\n"
        elif self.template.dialect.reasoning_fields:
            moved = message | {REASONING[0]: reasoning, "content": rest.lstrip()}
            other = self._after(prompt, _with_message(chat, first, moved), first, stop)
            if other.shows(message):
                return other
        knows_tags = END_THINK in str(self.template.source) or _is_open(prompt)
        if draft.shows(message) or (field and not knows_tags):
            return draft
        return _with_thought(draft, thought + rest[: len(rest) - len(rest.lstrip())])

    def _without_thought(self, draft: _Draft, chat: Chat, first: int, stop: int) -> _Draft:
        """If the prompt opens the reasoning, the model has to close it."""
        if not draft.unmet:
            return draft
        if self.template.dialect.reasoning_fields:
            thinking = _with_message(chat, first, chat.messages[first] | {REASONING[0]: MARK})
            text = self.template.try_render(thinking.with_messages(thinking.messages[:stop])) or ""
            if text.startswith(draft.prompt) and MARK in (said := text[len(draft.prompt) :]):
                return _Draft(draft.prompt, said.replace(MARK, "", 1))
        if _is_open(draft.prompt):
            return _with_thought(draft, f"{THINK}\n\n{END_THINK}\n\n")
        return draft

    def _after(self, prompt: str, chat: Chat, first: int, stop: int) -> _Draft:
        """What the finished chat has in the place of what follows the prompt."""
        text = self._text(chat, stop)
        if text.startswith(prompt):
            return _Draft(prompt, text[len(prompt) :])
        # Even the earlier messages may differ, so the two are compared from the last of those on.
        tagged = TaggedChat(chat)
        asked, text = self.prompt(tagged.chat, first), self._text(tagged.chat, stop)
        if last := next((x for x in reversed(tagged.tags_in(asked)) if x in text), None):
            asked, text = asked.rpartition(last)[2], text.rpartition(last)[2]
        unmet, said = _parted(asked, text)
        return _Draft(prompt, tagged.without_tags(said), unmet)

    def _text(self, chat: Chat, stop: int) -> str:
        """The rendering of the messages before number `stop`."""
        own = chat.with_messages(chat.messages[:stop])
        if (text := self.template.try_render(own)) is not None:
            return text
        # The template may insist on what follows, such as a call's result.
        tagged = TaggedChat(chat, "fLyq")  # the chat may be tagged already
        tags = [part.tag for part in tagged.parts if part.number == stop - 1]
        for last in range(stop, len(chat.messages)):
            longer = tagged.chat.with_messages(tagged.chat.messages[: last + 1])
            text = self.template.try_render(longer) or ""
            at = max(map(text.rfind, tags), default=-1)
            if at >= 0 and (end := self.template.end_pattern.search(text, at)):
                return tagged.without_tags(text[: end.end()])
            if chat.messages[last]["role"] == "assistant":
                break
        return self.template.render(own)

    def _require_whole(self, chat: Chat, first: int, stop: int, said: str) -> None:
        message = chat.messages[first]
        is_simple = stop == first + 1 and "tool_calls" not in message
        if is_simple and _final_text(message) in said:
            return
        tagged = TaggedChat(chat.with_messages(chat.messages[:stop]))
        if (text := self.template.try_render(tagged.chat)) is not None:
            for part in tagged.missing_from_answer(text, first):
                raise left_out(chat, part.name)


def _excerpt_start(chat: Chat, previous: int, number: int) -> int:
    """An answer that lies before all that may change from one answer's prompt to the next's."""
    start = previous
    if any(message["role"] == "user" for message in chat.messages[start:number]):
        start = last_before(chat, start, "user")  # a new question rewrites all since the last
    return last_before(chat, start, "assistant")


def last_before(chat: Chat, number: int, role: str) -> int:
    return next((n for n in range(number - 1, 0, -1) if chat.messages[n]["role"] == role), 0)


def _next_answer(chat: Chat, number: int) -> int:
    later = range(number + 1, len(chat.messages))
    return next((n for n in later if chat.messages[n]["role"] == "assistant"), len(chat.messages))


def _parted(asked: str, text: str) -> tuple[str, str]:
    """What is left of a prompt and of a text once they part. Spaces may differ before that."""
    ours, theirs = _WORD.findall(asked), _WORD.findall(text)
    shared = len(commonprefix([ours, theirs]))
    # The prompt may have more in its middle, such as a last instruction.
    sizes = range(len(ours) - shared, 0, -1)
    again = next((n for n in sizes if ours[-n:] == theirs[shared : shared + n]), 0)
    unmet = _after_words(asked, len(ours) if again else shared)
    said = _after_words(text, shared + again)
    spaces = said[: len(said) - len(said.lstrip())]
    return unmet.strip(), said.removeprefix(commonprefix([unmet, spaces]))


def _after_words(text: str, count: int) -> str:
    return text[max((word.end() for word in islice(_WORD.finditer(text), count)), default=0) :]


def _is_open(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINK)


def _is_closed(prompt: str) -> bool:
    return prompt.rstrip().endswith(END_THINK)


def _with_message(chat: Chat, number: int, message: Message) -> Chat:
    return chat.with_messages([*chat.messages[:number], message, *chat.messages[number + 1 :]])


def _with_thought(draft: _Draft, thought: str) -> _Draft:
    """`thought` is reasoning with its tags, of which the prompt may have the start."""
    prompt = draft.prompt
    if _is_closed(prompt):
        return draft
    if _is_open(prompt):
        spaces = prompt[len(prompt.rstrip()) :]
        thought = thought.lstrip().removeprefix(THINK).removeprefix(spaces)
    return _Draft(prompt, thought + _EMPTY_THOUGHT.sub("", draft.said).lstrip())
