"""What every tokenizer provides."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from types import MappingProxyType
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from fleetx.common.heartbeat import heartbeat

Ids = NDArray[np.int32]
Item = TypeVar("Item")


class Tokenizer(ABC):
    name: str
    vocab_size: int
    end_of_text: int
    # What transformers puts before and after each text, such as BOS.
    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()
    chat_template: Any = None  # Jinja source, or a list of `name` and `template`
    generation: Mapping[str, Any] = MappingProxyType({})  # generation_config.json

    @property
    def start_of_text(self) -> int:
        """What stands for an empty prompt."""
        return self.end_of_text

    @property
    def end_ids(self) -> tuple[int, ...]:
        """Each of these ends a generated sequence. The first is `end_of_text`."""
        return (self.end_of_text,)

    @abstractmethod
    def encode(self, texts: list[str]) -> list[Ids]:
        """Without the prefix, so also for the later parts of a text."""

    def with_prefix(self, ids: Ids) -> Ids:
        """A text that spells the prefix out does not get it again."""
        if tuple(ids[: len(self.prefix)]) == self.prefix:
            return ids
        return np.concatenate([np.array(self.prefix, np.int32), ids])

    @abstractmethod
    def decode(self, ids: list[int]) -> str:
        """Bytes that make no character become U+FFFD."""

    def spelled(self, ids: list[int]) -> str:
        """With special tokens."""
        runs = groupby(ids, lambda id_: id_ == self.end_of_text)
        end = self.spelling(self.end_of_text)
        return "".join(end * len([*x]) if is_end else self.decode([*x]) for is_end, x in runs)

    def spelling(self, id_: int) -> str:
        """As the vocabulary has it."""
        return self._spellings[id_]

    def bytes_of(self, id_: int) -> bytes:
        """What a token adds to a text, which may be part of a character."""
        return self.spelled([id_]).encode()

    def special_tokens(self) -> dict[str, int]:
        return {self.spelling(self.end_of_text): self.end_of_text}

    def named_tokens(self) -> dict[str, str]:
        """`eos_token` and the like, for a chat template."""
        return dict.fromkeys(["bos_token", "eos_token"], self.spelling(self.end_of_text))

    def with_template(
        self, template: Any, new_tokens: Sequence[str] = (), ends: Sequence[int] = ()
    ) -> "Tokenizer":
        """With this chat template, further special tokens and end tokens, if it can store them."""
        return self

    @abstractmethod
    def vocabulary(self) -> dict[str, int]: ...

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """The names and contents of the files that define this tokenizer."""

    @abstractmethod
    def exported(self, library: str, model_type: str) -> dict[str, bytes]:
        """The files from which `hf` or `paddlenlp` loads it, beside a model of that type."""

    def export_differences(self, library: str, model_type: str) -> Iterator[str]:
        """How that library would tokenize otherwise with those files, each as a clause."""
        yield from ()

    def special_ids(self) -> dict[str, Any]:
        """As config.json has them."""
        ends = list(self.end_ids) if len(self.end_ids) > 1 else self.end_of_text
        return {"bos_token_id": self.start_of_text, "eos_token_id": ends}

    def with_padding(self) -> "Tokenizer":
        """With a pad token, where that can be stored."""
        return self

    @cached_property
    def _spellings(self) -> dict[int, str]:
        return {id_: token for token, id_ in self.vocabulary().items()}

    @cached_property
    def checksum(self) -> str:
        """Of the whole definition, so equal only for two tokenizers that give the same ids."""
        return hashlib.sha256(b"".join(self.files().values())).hexdigest()

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two tokenizers whose ids mean the same."""
        vocabulary = json.dumps(sorted(self.vocabulary().items()))
        return hashlib.sha256(vocabulary.encode()).hexdigest()[:16]


def in_batches(
    items: Iterable[Item], characters: Callable[[Item], int], limit: int = 1 << 18
) -> Iterator[list[Item]]:
    """For a tokenizer, which is fastest on many texts, but takes many times their size."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += characters(item)
        if size >= limit:
            yield batch
            batch, size = [], 0
            heartbeat.beat()
    if batch:
        yield batch
