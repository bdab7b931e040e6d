"""Tokenizers: raw bytes, any that the `tokenizers` library reads, or the Chinese one."""

import hashlib
import json
from abc import ABC, abstractmethod
from array import array
from functools import cached_property
from pathlib import Path

import numpy as np
import tokenizers
from numpy.typing import NDArray

from fleetx.common.console import log
from fleetx.common.errors import InputError, first_line
from fleetx.common.hub import MissingFileError, find_file, lacks_file
from fleetx.common.text import MAX_JSON, read_json_object, read_text

BYTES = "bytes"
GPT2 = "openai-community/gpt2"
CHINESE = ("gpt-cpm-large-cn", "gpt-cpm-small-cn-distill")  # PaddleNLP's names
SENTENCEPIECE = "sentencepiece.model"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", SENTENCEPIECE)  # of `files()`
_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")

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


class ByteTokenizer(Tokenizer):
    """UTF-8 bytes, and 256 for the end of a text."""

    name, vocab_size, end_of_text = BYTES, 257, 256
    fingerprint = BYTES

    def encode(self, texts: list[str]) -> list[Ids]:
        return [np.frombuffer(text.encode(), np.uint8).astype(np.int32) for text in texts]

    def decode(self, ids: list[int]) -> str:
        return bytes(id_ for id_ in ids if id_ < 256).decode(errors="replace")

    def vocabulary(self) -> dict[str, int]:
        """In GPT-2's spelling, where the bytes that do not print take the letters from U+100."""
        letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        spare = (letter for letter in letters if ord(letter) > 255)
        spelt = [chr(byte) if chr(byte) in letters else next(spare) for byte in range(256)]
        return {token: id_ for id_, token in enumerate([*spelt, _END_TOKENS[0]])}

    def files(self) -> dict[str, bytes]:
        return {}

    def exported(self, format_name: str) -> dict[str, bytes]:
        backend = _byte_level(tokenizers.models.BPE(self.vocabulary(), []))
        return LibraryTokenizer(BYTES, backend, _END_TOKENS[0]).exported(format_name)


class LibraryTokenizer(Tokenizer):
    def __init__(self, name: str, backend: tokenizers.Tokenizer, end_token: str) -> None:
        backend.no_padding()
        backend.no_truncation()
        self.name, self._backend, self._end_token = name, backend, end_token
        self.vocab_size = max(backend.get_vocab().values()) + 1
        self.end_of_text = backend.token_to_id(end_token)

    def encode(self, texts: list[str]) -> list[Ids]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.frombuffer(array("I", encoding.ids), np.int32) for encoding in encodings]

    def decode(self, ids: list[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)

    def vocabulary(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def files(self) -> dict[str, bytes]:
        return {
            "tokenizer.json": self._backend.to_str().encode(),
            "tokenizer_config.json": json.dumps({"eos_token": self._end_token}).encode(),
        }

    def exported(self, format_name: str) -> dict[str, bytes]:
        files, definition = self.files(), json.loads(self._backend.to_str())
        settings = dict.fromkeys(["bos_token", "eos_token"], self._end_token)
        if format_name == "hf":
            settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        elif (definition["pre_tokenizer"] or {}).get("type") == "ByteLevel":
            settings["tokenizer_class"] = "GPTTokenizer"
            merges = [
                x if isinstance(x, str) else " ".join(x) for x in definition["model"]["merges"]
            ]
            files["merges.txt"] = "\n".join(["#version: 0.2", *merges, ""]).encode()
            files["vocab.json"] = json.dumps(self.vocabulary()).encode()
        else:
            log.warning(f"PaddleNLP's GPT has no class for the tokenizer {self.name}")
        return files | {"tokenizer_config.json": json.dumps(settings).encode()}


def tokenizer_beside(location: str) -> str | None:
    """`location`, unless that folder or hub repository has no tokenizer."""
    names = ("tokenizer.json", "vocab.json", SENTENCEPIECE)
    return None if all(lacks_file(location, name) for name in names) else location


def load_tokenizer(name: str) -> Tokenizer:
    """`name` is `bytes`, a tokenizer's file, a folder, a hub name, or one of CHINESE."""
    if name.lower() == BYTES:
        return ByteTokenizer()
    path = Path(name).expanduser()
    if name in CHINESE or path.name == SENTENCEPIECE or (path / SENTENCEPIECE).exists():
        from fleetx.data.chinese_tokenizer import ChineseTokenizer

        return ChineseTokenizer(name)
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
    if backend.get_vocab_size() == 257 and backend.get_vocab() == ByteTokenizer().vocabulary():
        return ByteTokenizer()  # as `convert` wrote it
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
        return _byte_level(tokenizers.models.BPE.from_file(*files))
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{location}: not a GPT-2 vocabulary: {first_line(error)}") from None


def _byte_level(model: tokenizers.models.BPE) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([t for t in _END_TOKENS[:1] if backend.token_to_id(t) is not None])
    return backend


def _parse(path: Path) -> tokenizers.Tokenizer:
    text = read_text(path, MAX_JSON, "a tokenizer")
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
