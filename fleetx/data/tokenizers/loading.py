"""Finds and loads the tokenizer that a name, a folder or a file stands for."""

from pathlib import Path

import tokenizers

from fleetx.common.errors import InputError, first_line
from fleetx.common.hub import MissingFileError, find_file, lacks_file
from fleetx.common.text import MAX_JSON, read_text
from fleetx.data.tokenizers import settings as companions
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.data.tokenizers.chinese import SENTENCEPIECE, ChineseTokenizer
from fleetx.data.tokenizers.library import (
    BYTES,
    END_OF_TEXT,
    GENERATION,
    SETTINGS,
    ByteTokenizer,
    LibraryTokenizer,
    byte_level,
)
from fleetx.data.tokenizers.pipelines import PROBE

GPT2 = "openai-community/gpt2"
CHINESE = ("gpt-cpm-large-cn", "gpt-cpm-small-cn-distill")  # PaddleNLP's names
TOKENIZER_FILES = ("tokenizer.json", SETTINGS, GENERATION, SENTENCEPIECE)  # of `files()`
_OWN_FOLDERS = ("manifest.json", "fleetx.json")  # a checkpoint has one, and an export the other
_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


def tokenizer_beside(location: str) -> str | None:
    """`location`, unless that folder or hub repository has no tokenizer."""
    names = ("tokenizer.json", "vocab.json", SENTENCEPIECE, "tokenizer.model")
    return None if all(lacks_file(location, name) for name in names) else location


def load_tokenizer(name: str) -> Tokenizer:
    """`name` is `bytes`, a tokenizer's file, a folder, a hub name, or one of CHINESE."""
    if name.lower() == BYTES:
        return ByteTokenizer()
    path = Path(name).expanduser()
    if name in CHINESE or path.name == SENTENCEPIECE or (path / SENTENCEPIECE).exists():
        return ChineseTokenizer(name)
    try:
        backend, has_json = (_parse(path), True) if path.is_file() else _find_backend(name)
    except MissingFileError as error:
        raise MissingFileError(f"tokenizer: {error}") from None
    location = str(path.parent) if path.is_file() else name
    settings, config = (
        companions.read_settings(location),
        companions.read_object(location, "config.json"),
    )
    if [*settings] == ["eos_token"] and any(
        Path(location, x).expanduser().exists() for x in _OWN_FOLDERS
    ):
        backend.post_processor = None  # the release that stored just this key trained without BOS
    else:
        companions.add_tokens(location, backend, settings)
    if not has_json:
        companions.add_splitting(backend, settings, config)
        companions.add_template(backend, settings)
    settings = _with_end_token(name, companions.lasting(settings), backend)
    tokenizer = LibraryTokenizer(
        name, backend, settings, companions.read_generation(location, config)
    )
    return ByteTokenizer() if _is_plain_bytes(tokenizer) else tokenizer


def _find_backend(location: str) -> tuple[tokenizers.Tokenizer, bool]:
    """The second result tells whether it came from a tokenizer.json."""
    try:
        return _parse(find_file(location, "tokenizer.json")), True
    except MissingFileError as missing:
        try:
            files = [str(find_file(location, name)) for name in ("vocab.json", "merges.txt")]
        except MissingFileError:
            if Path(location, "tokenizer.model").expanduser().exists():
                raise InputError(
                    f"{location} has only SentencePiece's tokenizer.model; load it in transformers "
                    "and save it, which writes a tokenizer.json"
                ) from None
            raise missing from None
    try:
        return byte_level(tokenizers.models.BPE.from_file(*files)), False
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{location}: not a GPT-2 vocabulary: {first_line(error)}") from None


def _parse(path: Path) -> tokenizers.Tokenizer:
    text = read_text(path, MAX_JSON, "a tokenizer")
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{path} is not a tokenizer.json: {first_line(error)}") from None


def _with_end_token(
    name: str, settings: companions.Settings, backend: tokenizers.Tokenizer
) -> companions.Settings:
    for token in filter(None, (settings.get("eos_token"), *_END_TOKENS)):
        if backend.token_to_id(token) is not None:
            # GPT-2's files name no token, and its class gives this one all three roles.
            roles = (
                ("bos_token", "unk_token")
                if token == END_OF_TEXT and "eos_token" not in settings
                else ()
            )
            return dict.fromkeys(roles, token) | settings | {"eos_token": token}
    raise InputError(
        f"the tokenizer {name} has no end-of-text token; add <|endoftext|> to it, or name one "
        f"as eos_token in a {SETTINGS} beside it"
    )


def _is_plain_bytes(tokenizer: LibraryTokenizer) -> bool:
    """Whether it is the byte tokenizer, as `convert` wrote it."""
    plain = ByteTokenizer()
    if tokenizer.vocab_size != plain.vocab_size or tokenizer.vocabulary() != plain.vocabulary():
        return False
    around = tokenizer.prefix + tokenizer.suffix
    has_more = around or len(tokenizer.end_ids) > 1 or tokenizer.chat_template
    return not has_more and tokenizer.encode([PROBE])[0].tolist() == [*PROBE.encode()]
