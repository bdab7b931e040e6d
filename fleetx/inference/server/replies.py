"""What a request gets back: its tokens as a whole, or as the chunks of a stream."""

import codecs
import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import ClassVar

from fleetx.inference.chat.parser import AnswerParser
from fleetx.inference.chat.turn import as_message
from fleetx.inference.engine import InferenceEngine
from fleetx.inference.search import FinishReason, Search
from fleetx.inference.server.protocol import CompletionParameters, Json, Parameters
from fleetx.inference.server.worker import Echo, Token


@dataclass
class _Sequence:
    """`logprobs` lists only the tokens of the text, so not an end token or a stop text's."""

    texts: list[str] = field(default_factory=list)
    length: int = 0
    listed: list[Token] = field(default_factory=list)
    held: deque[Token] = field(default_factory=deque)  # their text is not certain yet
    finish_reason: FinishReason | None = None

    def add(self, text: str, tokens: list[Token], lists_all: bool) -> list[Token]:
        """Returns the tokens that are listed from now on."""
        self.texts.append(text)
        self.length += len(text)
        self.held += tokens
        first, lists_all = len(self.listed), lists_all or self.finish_reason == "length"
        while self.held and (self.held[0].start < self.length or lists_all):
            self.listed.append(self.held.popleft())
        return self.listed[first:]


class Reply(ABC):
    id_prefix: str
    kinds: tuple[str, str]  # of the whole, and of a chunk
    opening: ClassVar[Json] = {}  # what starts each sequence of a stream

    def __init__(self, engine: InferenceEngine, given: Parameters, searches: list[Search]) -> None:
        name = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._head = {"id": name, "created": int(time.time()), "model": engine.name}
        self.tokenizer, self._has_logprobs = engine.tokenizer, given.alternatives is not None
        self.stream = given.stream_options if given.stream else None
        self.unfinished = sum(search.width for search in searches)  # sequences
        self._searches, self._new_tokens = searches, 0
        self._sequences: dict[int, _Sequence] = defaultdict(_Sequence)

    def add(self, event: Token | Echo) -> list[Token]:
        self.unfinished -= 1 if event.finish_reason else 0
        self._new_tokens += isinstance(event, Token)
        self._sequences[event.index].finish_reason = event.finish_reason
        return self._extend(event)

    def chunks(self, event: Token | Echo) -> list[Json]:
        """Adds the event too."""
        choices = []
        if self.opening and event.index not in self._sequences:
            empty = {"index": event.index, "logprobs": None, "finish_reason": None}
            choices.append(self.opening | empty)
        listed = self.add(event)
        choices.append(self._choice(event.index, self._sequences[event.index].texts[-1], listed))
        usage = {"usage": None} if self.stream and self.stream.include_usage else {}
        return [self._head | {"object": self.kinds[1], "choices": [x]} | usage for x in choices]

    def usage_chunk(self) -> Json:
        return self._head | {"object": self.kinds[1], "choices": [], "usage": self._usage()}

    def whole(self) -> Json:
        choices = [
            self._choice(index, "".join(sequence.texts), sequence.listed)
            for index, sequence in sorted(self._sequences.items())
        ]
        return self._head | {"object": self.kinds[0], "choices": choices, "usage": self._usage()}

    @abstractmethod
    def content(self, index: int, text: str) -> Json:
        """Is given each part of a sequence's text once."""

    @abstractmethod
    def logprobs(self, tokens: list[Token]) -> Json: ...

    def _extend(self, event: Token | Echo) -> list[Token]:
        assert isinstance(event, Token)
        return self._sequences[event.index].add(event.text, [event], lists_all=False)

    def _choice(self, index: int, text: str, tokens: list[Token]) -> Json:
        return {
            "index": index,
            "logprobs": self.logprobs(tokens) if self._has_logprobs else None,
            "finish_reason": self._sequences[index].finish_reason,
        } | self.content(index, text)

    def _usage(self) -> Json:
        given, new = sum(len(search.prompt) for search in self._searches), self._new_tokens
        usage = {"prompt_tokens": given, "completion_tokens": new, "total_tokens": given + new}
        cached = sum(search.cached_tokens for search in self._searches)
        return usage | {"prompt_tokens_details": {"cached_tokens": cached}}

    def _name(self, token: int) -> str:
        return self.tokenizer.bytes_of(token).decode(errors="backslashreplace")


class CompletionReply(Reply):
    id_prefix, kinds = "cmpl", ("text_completion", "text_completion")

    def __init__(
        self, engine: InferenceEngine, given: CompletionParameters, searches: list[Search]
    ) -> None:
        super().__init__(engine, given, searches)
        prompts = given.prompt if given.echo else []
        self._echoed = [x if isinstance(x, str) else self.tokenizer.decode(x) for x in prompts]
        self._width = given.n

    def content(self, index: int, text: str) -> Json:
        return {"text": text}

    def logprobs(self, tokens: list[Token]) -> Json:
        return {
            "tokens": [self._name(token.id) for token in tokens],
            "token_logprobs": [token.log_probability for token in tokens],
            "top_logprobs": [self._likeliest_and_own(token) for token in tokens],
            "text_offset": [token.start for token in tokens],
        }

    def _extend(self, event: Token | Echo) -> list[Token]:
        """With an echo, all tokens are listed, since those who score a text count from the end."""
        sequence, number = self._sequences[event.index], event.index // self._width
        prompt = self._echoed[number] if self._echoed else ""
        if isinstance(event, Echo):
            return sequence.add(prompt, self._prompt_tokens(event, number), lists_all=True)
        token = replace(event, start=len(prompt) + event.start)
        return sequence.add(token.text, [token], lists_all=bool(self._echoed))

    def _prompt_tokens(self, echo: Echo, number: int) -> list[Token]:
        if not (self._echoed and self._has_logprobs):
            return []
        ids = self._searches[number].prompt.tolist()
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        *starts, end = accumulate((len(decode(self.tokenizer.bytes_of(x))) for x in ids), initial=0)
        added = end - len(self._echoed[number])  # by the tokenizer, such as BOS or a space
        return [
            Token(echo.index, token, max(0, start - added), "", *score)
            for token, start, score in zip(ids, starts, [(None, []), *echo.scores], strict=True)
        ]

    def _likeliest_and_own(self, token: Token) -> dict[str, float] | None:
        if token.log_probability is None:
            return None
        named: dict[str, float] = {}
        for other, value in (*token.alternatives, (token.id, token.log_probability)):
            named.setdefault(self._name(other), value)  # two tokens may have one name
        return named


class ChatReply(Reply):
    id_prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")
    opening: ClassVar[Json] = {"delta": {"role": "assistant", "content": ""}}

    def __init__(
        self,
        engine: InferenceEngine,
        given: Parameters,
        searches: list[Search],
        parser: Callable[[], AnswerParser],
    ) -> None:
        super().__init__(engine, given, searches)
        self._parsers = defaultdict[int, AnswerParser](parser)
        self._calls = Counter[int]()  # of each sequence so far

    def content(self, index: int, text: str) -> Json:
        reason = self._sequences[index].finish_reason
        new = self._parsers[index].add(text, is_last=reason is not None)
        message, earlier = as_message(new), self._calls[index]
        self._calls[index] += len(new.calls)
        ending = {"finish_reason": "tool_calls"} if reason == "stop" and self._calls[index] else {}
        if not self.stream:
            return {"message": message | {"refusal": None}} | ending
        for number, call in enumerate(message.get("tool_calls", ()), earlier):
            call["index"] = number
        delta = {name: value for name, value in message.items() if value and name != "role"}
        return {"delta": delta or {"content": ""}} | ending

    def logprobs(self, tokens: list[Token]) -> Json:
        content = [
            self._entry(token.id, token.log_probability)
            | {"top_logprobs": [self._entry(*pair) for pair in token.alternatives]}
            for token in tokens
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, log_probability: float | None) -> Json:
        raw = self.tokenizer.bytes_of(token)
        return {"token": self._name(token), "logprob": log_probability, "bytes": list(raw)}
