"""Divides an answer, as it grows, into its reasoning, its text and its tool calls."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from fleetx.data.readers.chats import END_THINK, THINK
from fleetx.data.tokenizers.chat_renderer import any_of
from fleetx.inference.chat.formats import Call, CallFormat, Tools
from fleetx.inference.transcript import start_of_any

# Where a prompt leaves the model: it may reason, is reasoning, has reasoned, or is in mid-answer.
Stage = Literal["start", "reasoning", "answer", "text"]
_MOST_ENDS = 16  # that a call's arguments may spell out, since each costs a reading of the call


@dataclass
class Answer:
    """Or what a piece of text adds to one."""

    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class AnswerParser:
    """Its results do not depend on how the text is divided.

    Only markers are left out, with the white space around them. A call is given once it is
    complete, and one that is malformed, cut off or to an unknown function stays text.
    """

    def __init__(
        self,
        stage: Stage = "start",
        form: CallFormat | None = None,
        tools: Tools | None = None,
        wrappers: Mapping[str, str] | None = None,
    ) -> None:
        """`wrappers` has the tags that may enclose the text after the reasoning."""
        self._form, self._tools = form if tools else None, tools or {}
        self._markers = [x for x in (form.start, *form.other_starts) if x] if form and tools else []
        self._wrappers, self._wrapper_end = wrappers or {}, ""
        steps = {"start": self._start, "reasoning": self._reasoning, "answer": self._answer}
        self._step = steps.get(stage, self._text)  # reads on, and returns whether to go on
        self._rest, self._is_last, self._new = "", False, Answer()
        self._space = ""  # came before `_rest`, and is dropped if a marker follows
        self._follows_marker = False  # so that white space is dropped
        # Of an open block of calls: its start, how much is known to hold no end, and the ends tried
        self._opened, self._searched, self._ends = "", 0, 0

    def add(self, text: str, is_last: bool = False) -> Answer:
        self._rest, self._is_last, self._new = self._rest + text, is_last, Answer()
        while self._step():
            pass
        return self._new

    def _start(self) -> bool:
        if (found := self._opens_with([THINK])) is not None:
            self._step = self._reasoning if found else self._answer
            self._wrappers = self._wrappers if found else {}
        return found is not None

    def _reasoning(self) -> bool:
        text, marker = self._up_to([END_THINK])
        self._new.reasoning += text
        if marker:
            self._space, self._follows_marker, self._step = "", True, self._answer
        return bool(marker)

    def _answer(self) -> bool:
        if (found := self._opens_with(self._wrappers)) is None:
            return False
        self._wrapper_end, self._step = self._wrappers.get(found, ""), self._bare_call
        return True

    def _bare_call(self) -> bool:
        is_possible = self._form and not self._form.start
        if is_possible and not self._rest.strip() and not self._is_last:
            return False
        is_call = is_possible and self._rest.lstrip().startswith("{")
        self._step = self._block if is_call else self._text
        return True

    def _text(self) -> bool:
        text, marker = self._up_to([*self._markers, *filter(None, [self._wrapper_end])])
        self._new.content += text
        if marker in self._markers:
            self._opened, self._searched, self._ends, self._step = marker, 0, 0, self._block
        elif marker:
            self._wrapper_end, self._follows_marker = "", True
        return bool(marker)

    def _block(self) -> bool:
        assert self._form
        end, found = self._form.end, None
        while end and not found and self._ends < _MOST_ENDS:
            if (at := self._rest.find(end, self._searched)) < 0:
                self._searched = max(self._searched, len(self._rest) - len(end))
                break
            self._searched, self._ends = at + len(end), self._ends + 1
            found = self._form.read(self._rest[: self._searched], self._tools)
        if not (found or self._is_last or self._ends == _MOST_ENDS):
            return False
        if found := found or (None if end else self._form.read(self._rest, self._tools)):
            self._new.calls += found[0]
            self._rest, self._follows_marker = self._rest[found[1] :], True
        elif self._opened:
            self._new.content += self._space + self._opened
            self._space, self._follows_marker = "", False
        self._step = self._text
        return True

    def _opens_with(self, markers: Collection[str]) -> str | None:
        """Takes the one that comes first but for white space. None while that is still open."""
        rest = self._rest.lstrip()
        if found := next((marker for marker in markers if rest.startswith(marker)), ""):
            self._rest, self._follows_marker = rest[len(found) :], True
        is_open = not (found or self._is_last) and any(x.startswith(rest) for x in markers)
        return None if is_open else found

    def _up_to(self, markers: list[str]) -> tuple[str, str]:
        """Takes the text that surely precedes the next marker, and that marker if it has come."""
        found = any_of(markers).search(self._rest)
        stop = len(self._rest) if self._is_last else start_of_any(markers, self._rest)
        stop, marker = (found.start(), found[0]) if found else (stop, "")
        text, self._rest = self._rest[:stop], self._rest[stop + len(marker) :]
        text = text.lstrip() if self._follows_marker else text
        if self._follows_marker and not text:
            return "", marker
        text, self._follows_marker = self._space + text, False
        words = text.rstrip() if markers and (found or not self._is_last) else text
        self._space = text[len(words) :]
        return words, marker
