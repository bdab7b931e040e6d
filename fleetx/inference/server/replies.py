"""A request's tokens in OpenAI's forms, as chunks of a stream or as a whole."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any, ClassVar

from fleetx.data.tokenizers.base import Tokenizer
from fleetx.inference.search import FinishReason
from fleetx.inference.server.requests import StreamOptions
from fleetx.inference.server.worker import Token

Json = dict[str, Any]


@dataclass
class _Sequence:
    """`logprobs` lists only the tokens of the text, so not an end token or a stop text's."""

    texts: list[str] = field(default_factory=list)  # one for each token
    length: int = 0
    listed: list[Token] = field(default_factory=list)
    held: deque[Token] = field(default_factory=deque)  # their text is not certain yet
    finish_reason: FinishReason | None = None

    def add(self, token: Token) -> list[Token]:
        """Returns the tokens that are listed from now on."""
        self.texts.append(token.text)
        self.length, self.finish_reason = self.length + len(token.text), token.finish_reason
        self.held.append(token)
        first = len(self.listed)
        while self.held and (self.held[0].start < self.length or self.finish_reason == "length"):
            self.listed.append(self.held.popleft())
        return self.listed[first:]


class Reply(ABC):
    id_prefix: str
    kinds: tuple[str, str]  # of the whole, and of a chunk
    opening: ClassVar[Json] = {}  # what starts each sequence of a stream

    def __init__(
        self,
        model: str,
        tokenizer: Tokenizer,
        prompt_tokens: int,
        has_logprobs: bool,
        stream: StreamOptions | None,
    ) -> None:
        name = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._head = {"id": name, "created": int(time.time()), "model": model}
        self.tokenizer, self.stream = tokenizer, stream
        self._prompt_tokens, self._has_logprobs = prompt_tokens, has_logprobs
        self._sequences: dict[int, _Sequence] = defaultdict(_Sequence)

    def add(self, token: Token) -> list[Token]:
        return self._sequences[token.index].add(token)

    def chunks(self, token: Token) -> list[Json]:
        """Adds the token too."""
        choices = []
        if self.opening and token.index not in self._sequences:
            empty = {"index": token.index, "logprobs": None, "finish_reason": None}
            choices.append(self.opening | empty)
        choices.append(self._choice(token.index, token.text, self.add(token)))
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
    def content(self, text: str) -> Json: ...

    @abstractmethod
    def logprobs(self, tokens: list[Token]) -> Json: ...

    def _choice(self, index: int, text: str, tokens: list[Token]) -> Json:
        return self.content(text) | {
            "index": index,
            "logprobs": self.logprobs(tokens) if self._has_logprobs else None,
            "finish_reason": self._sequences[index].finish_reason,
        }

    def _usage(self) -> Json:
        given, new = self._prompt_tokens, sum(len(x.texts) for x in self._sequences.values())
        return {"prompt_tokens": given, "completion_tokens": new, "total_tokens": given + new}

    def _name(self, token: int) -> str:
        return self.tokenizer.bytes_of(token).decode(errors="backslashreplace")


class CompletionReply(Reply):
    id_prefix, kinds = "cmpl", ("text_completion", "text_completion")

    def content(self, text: str) -> Json:
        return {"text": text}

    def logprobs(self, tokens: list[Token]) -> Json:
        return {
            "tokens": [self._name(token.id) for token in tokens],
            "token_logprobs": [token.log_probability for token in tokens],
            "top_logprobs": [self._likeliest_and_own(token) for token in tokens],
            "text_offset": [token.start for token in tokens],
        }

    def _likeliest_and_own(self, token: Token) -> dict[str, float]:
        named: dict[str, float] = {}
        for other, value in token.alternatives:
            named.setdefault(self._name(other), value)  # two tokens may have one name
        return named | {self._name(token.id): token.log_probability}


class ChatReply(Reply):
    id_prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")
    opening: ClassVar[Json] = {"delta": {"role": "assistant", "content": ""}}

    def content(self, text: str) -> Json:
        if self.stream:
            return {"delta": {"content": text}}
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def logprobs(self, tokens: list[Token]) -> Json:
        content = [
            self._entry(token.id, token.log_probability)
            | {"top_logprobs": [self._entry(*pair) for pair in token.alternatives]}
            for token in tokens
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, log_probability: float) -> Json:
        raw = self.tokenizer.bytes_of(token)
        return {"token": self._name(token), "logprob": log_probability, "bytes": list(raw)}
