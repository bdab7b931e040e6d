"""A request's tokens in OpenAI's forms, as chunks of a stream or as a whole."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from itertools import accumulate
from typing import Any, ClassVar

from fleetx.data.tokenizers.base import Tokenizer
from fleetx.inference.server.worker import Token

Json = dict[str, Any]


class Reply(ABC):
    id_prefix: str
    kinds: tuple[str, str]  # of the whole, and of a chunk
    opening: ClassVar[Json] = {}  # what starts each sequence of a stream

    def __init__(
        self, model: str, tokenizer: Tokenizer, prompt_tokens: int, has_logprobs: bool
    ) -> None:
        name = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._head = {"id": name, "created": int(time.time()), "model": model}
        self.tokenizer, self._prompt_tokens, self._has_logprobs = (
            tokenizer,
            prompt_tokens,
            has_logprobs,
        )
        self._tokens: dict[int, list[Token]] = defaultdict(list)

    def add(self, token: Token) -> None:
        self._tokens[token.index].append(token)

    def chunks(self, token: Token) -> list[Json]:
        """For the token that was added last."""
        earlier = self._tokens[token.index][:-1]
        choices = [self._choice([token], earlier)]
        if self.opening and not earlier:
            empty = {"index": token.index, "logprobs": None, "finish_reason": None}
            choices.insert(0, self.opening | empty)
        return [self._head | {"object": self.kinds[1], "choices": [choice]} for choice in choices]

    def usage_chunk(self) -> Json:
        return self._head | {"object": self.kinds[1], "choices": [], "usage": self._usage()}

    def whole(self) -> Json:
        choices = [self._choice(tokens, None) for _, tokens in sorted(self._tokens.items())]
        return self._head | {"object": self.kinds[0], "choices": choices, "usage": self._usage()}

    @abstractmethod
    def content(self, text: str, is_chunk: bool) -> Json: ...

    @abstractmethod
    def logprobs(self, tokens: list[Token], earlier: list[Token]) -> Json: ...

    def _choice(self, tokens: list[Token], earlier: list[Token] | None) -> Json:
        """`earlier` has the tokens of the chunks before this one, and is None for a whole."""
        return self.content("".join(token.text for token in tokens), earlier is not None) | {
            "index": tokens[0].index,
            "logprobs": self.logprobs(tokens, earlier or []) if self._has_logprobs else None,
            "finish_reason": tokens[-1].finish_reason,
        }

    def _usage(self) -> Json:
        given, new = self._prompt_tokens, sum(map(len, self._tokens.values()))
        return {"prompt_tokens": given, "completion_tokens": new, "total_tokens": given + new}


class CompletionReply(Reply):
    id_prefix, kinds = "cmpl", ("text_completion", "text_completion")

    def content(self, text: str, is_chunk: bool) -> Json:
        return {"text": text}

    def logprobs(self, tokens: list[Token], earlier: list[Token]) -> Json:
        start = sum(len(token.text) for token in earlier)
        return {
            "tokens": [self._name(token.id) for token in tokens],
            "token_logprobs": [token.log_probability for token in tokens],
            "top_logprobs": [
                {self._name(x): value for x, value in reversed(token.alternatives)}
                for token in tokens
            ],
            "text_offset": [*accumulate((len(token.text) for token in tokens[:-1]), initial=start)],
        }

    def _name(self, token: int) -> str:
        return self.tokenizer.bytes_of(token).decode(errors="backslashreplace")


class ChatReply(Reply):
    id_prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")
    opening: ClassVar[Json] = {"delta": {"role": "assistant", "content": ""}}

    def content(self, text: str, is_chunk: bool) -> Json:
        if is_chunk:
            return {"delta": {"content": text}}
        return {"message": {"role": "assistant", "content": text}}

    def logprobs(self, tokens: list[Token], earlier: list[Token]) -> Json:
        return {
            "content": [
                self._entry(token.id, token.log_probability)
                | {"top_logprobs": [self._entry(*pair) for pair in token.alternatives]}
                for token in tokens
            ]
        }

    def _entry(self, token: int, log_probability: float) -> Json:
        raw = self.tokenizer.bytes_of(token)
        name = raw.decode(errors="backslashreplace")
        return {"token": name, "logprob": log_probability, "bytes": list(raw)}
