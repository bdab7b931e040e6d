"""Tokenizers: raw bytes, or any that the `tokenizers` library reads."""

import hashlib
import json
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path

import numpy as np
import tokenizers
from numpy.typing import NDArray

from fleetx.common.errors import InputError, first_line
from fleetx.common.hub import MissingFileError, find_file, read_json_object
from fleetx.common.text import read_blocks

BYTES = "bytes"
GPT2 = "openai-community/gpt2"
_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")

Ids = NDArray[np.int32]


class Tokenizer(ABC):
    name: str
    vocab_size: int
    end_of_text: int

    @abstractmethod
    def encode(self, texts: list[str]) -> list[Ids]: ...

    @abstractmethod
    def files(self) -> dict[str, str]:
        """The names and contents of the files that define this tokenizer."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Equal for two tokenizers whose ids mean the same."""


class ByteTokenizer(Tokenizer):
    """UTF-8 bytes, and 256 for the end of a text."""

    name, vocab_size, end_of_text = BYTES, 257, 256
    fingerprint = BYTES

    def encode(self, texts: list[str]) -> list[Ids]:
        return [np.frombuffer(text.encode(), np.uint8).astype(np.int32) for text in texts]

    def files(self) -> dict[str, str]:
        return {}


class LibraryTokenizer(Tokenizer):
    def __init__(self, name: str, backend: tokenizers.Tokenizer, end_token: str) -> None:
        backend.no_padding()
        backend.no_truncation()
        self.name, self._backend, self._end_token = name, backend, end_token
        self.vocab_size = max(backend.get_vocab().values()) + 1
        self.end_of_text = backend.token_to_id(end_token)

    def encode(self, texts: list[str]) -> list[Ids]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def files(self) -> dict[str, str]:
        return {
            "tokenizer.json": self._backend.to_str(),
            "tokenizer_config.json": json.dumps({"eos_token": self._end_token}),
        }

    @cached_property
    def fingerprint(self) -> str:
        vocabulary = json.dumps(sorted(self._backend.get_vocab().items()))
        return hashlib.sha256(vocabulary.encode()).hexdigest()[:16]


def load_tokenizer(name: str) -> Tokenizer:
    """`name` is `bytes`, a tokenizer.json, a folder or a hub name."""
    if name.lower() == BYTES:
        return ByteTokenizer()
    path = Path(name).expanduser()
    try:
        backend = _parse(path) if path.is_file() else _find_backend(name)
    except MissingFileError as error:
        raise MissingFileError(f"tokenizer: {error}") from None
    end_token = _find_end_token(str(path.parent) if path.is_file() else name, backend)
    if end_token is None:
        raise InputError(
            f"the tokenizer {name} has no end-of-text token; add <|endoftext|> to it, or name one "
            "as eos_token in a tokenizer_config.json beside it"
        )
    return LibraryTokenizer(name, backend, end_token)


def _find_backend(location: str) -> tokenizers.Tokenizer:
    try:
        return _parse(find_file(location, "tokenizer.json"))
    except MissingFileError as missing:
        try:
            files = [str(find_file(location, name)) for name in ("vocab.json", "merges.txt")]
        except MissingFileError:
            raise missing from None
    try:
        backend = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(*files))
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{location}: not a GPT-2 vocabulary: {first_line(error)}") from None
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([t for t in _END_TOKENS[:1] if backend.token_to_id(t) is not None])
    return backend


def _parse(path: Path) -> tokenizers.Tokenizer:
    text = "".join(read_blocks(path))
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{path} is not a tokenizer.json: {first_line(error)}") from None


def _find_end_token(location: str, backend: tokenizers.Tokenizer) -> str | None:
    usual = [token for token in _END_TOKENS if backend.token_to_id(token) is not None]
    if usual and not Path(location).expanduser().exists():
        return usual[0]  # spares the hub a request
    try:
        named = read_json_object(find_file(location, "tokenizer_config.json")).get("eos_token")
    except MissingFileError:
        named = None
    named = named.get("content") if isinstance(named, dict) else named
    if isinstance(named, str) and backend.token_to_id(named) is not None:
        return named
    return usual[0] if usual else None
