"""What every tokenizer provides."""

import hashlib
import json
from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]


class Tokenizer(ABC):
    name: str
    vocab_size: int
    end_of_text: int

    @abstractmethod
    def encode(self, texts: list[str]) -> list[Ids]: ...

    @abstractmethod
    def decode(self, ids: list[int]) -> str:
        """Bytes that make no character become U+FFFD."""

    @abstractmethod
    def vocabulary(self) -> dict[str, int]: ...

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """The names and contents of the files that define this tokenizer."""

    @abstractmethod
    def exported(self, format_name: str) -> dict[str, bytes]:
        """The files from which `hf` or `paddlenlp` loads it."""

    @cached_property
    def checksum(self) -> str:
        """Of the whole definition, so equal only for two tokenizers that give the same ids."""
        return hashlib.sha256(b"".join(self.files().values())).hexdigest()

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two tokenizers whose ids mean the same."""
        vocabulary = json.dumps(sorted(self.vocabulary().items()))
        return hashlib.sha256(vocabulary.encode()).hexdigest()[:16]
