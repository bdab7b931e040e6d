"""Finds and loads the tokenizer that a name, a folder or a file stands for."""

from pathlib import Path

import tokenizers

from fleetx.common.errors import InputError, first_line
from fleetx.common.hub import MissingFileError, find_file, lacks_file
from fleetx.common.text import MAX_JSON, read_json_object, read_text
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.data.tokenizers.chinese import SENTENCEPIECE, ChineseTokenizer
from fleetx.data.tokenizers.library import (
    BYTES,
    END_OF_TEXT,
    ByteTokenizer,
    LibraryTokenizer,
    byte_level,
)

GPT2 = "openai-community/gpt2"
CHINESE = ("gpt-cpm-large-cn", "gpt-cpm-small-cn-distill")  # PaddleNLP's names
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", SENTENCEPIECE)  # of `files()`
_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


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
        return byte_level(tokenizers.models.BPE.from_file(*files))
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{location}: not a GPT-2 vocabulary: {first_line(error)}") from None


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
