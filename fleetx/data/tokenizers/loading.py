"""Finds and loads the tokenizer that a name, a folder or a file stands for."""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from fleetx.common.console import log
from fleetx.common.errors import InputError, first_line
from fleetx.common.gguf_files import find_gguf
from fleetx.common.gguf_header import read_header
from fleetx.common.hub import MissingFileError, find_file, lacks_file, optional_file
from fleetx.common.text import MAX_JSON, read_text
from fleetx.data.tokenizers import sentencepiece_model
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.data.tokenizers.chinese import SENTENCEPIECE, ChineseTokenizer
from fleetx.data.tokenizers.library import (
    BYTES,
    GENERATION,
    SETTINGS,
    ByteTokenizer,
    LibraryTokenizer,
    byte_level,
)
from fleetx.data.tokenizers.pipelines import PROBE, QWEN2_WORDS, QWEN35_WORDS, split_then_bytes
from fleetx.data.tokenizers.sentencepiece_model import Model, read_model
from fleetx.data.tokenizers.sentencepiece_tokenizer import STORED_MODEL, SentencePieceTokenizer
from fleetx.data.tokenizers.settings import (
    Settings,
    add_tokens,
    frame,
    frame_as_set,
    lasting,
    read_generation,
    read_object,
    read_settings,
    with_end_token,
)

GPT2 = "openai-community/gpt2"
CHINESE = ("gpt-cpm-large-cn", "gpt-cpm-small-cn-distill")  # PaddleNLP's names
# What `files()` may have
TOKENIZER_FILES = ("tokenizer.json", SETTINGS, GENERATION, SENTENCEPIECE, STORED_MODEL)
# transformers' classes of these names add BOS, unless the settings forbid it.
_STARTS_WITH_BOS = re.compile("llama|gemma|mi[sx]tral")
_OWN_FOLDERS = ("manifest.json", "fleetx.json")  # a checkpoint has one, and an export the other


def tokenizer_beside(location: str) -> str | None:
    """`location`, unless that folder or hub repository has no tokenizer."""
    names = ("tokenizer.json", "vocab.json", SENTENCEPIECE, "tokenizer.model")
    return None if all(lacks_file(location, name) for name in names) else location


def load_tokenizer(name: str) -> Tokenizer:
    """`name` is `bytes`, a tokenizer's or GGUF file, a folder, a hub name, or one of CHINESE."""
    if name.lower() == BYTES:
        return ByteTokenizer()
    path = Path(name).expanduser()
    if name in CHINESE or path.name == SENTENCEPIECE or (path / SENTENCEPIECE).exists():
        return ChineseTokenizer(name)
    if parts := find_gguf(name):
        return _from_gguf(name, parts[0])
    try:
        source = path if path.is_file() else _find_source(name)
    except MissingFileError as error:
        raise MissingFileError(f"tokenizer: {error}") from None
    location = str(path.parent) if path.is_file() else name
    settings, config = read_settings(location), read_object(location, "config.json")
    if source.suffix in (".model", ".spm"):
        model = read_model(source)
        settings = sentencepiece_model.named_pieces(model) | settings
        backend = _from_sentencepiece(location, model, settings, config)
    elif source.name == "vocab.json" and source != path:
        model, backend = None, _from_vocabulary(location, settings, config)
    else:
        stored = source.with_name(STORED_MODEL)
        model = read_model(stored) if stored.exists() else None
        backend = _from_json(location, source, settings)
    backend, settings = _without_image_token(name, backend, settings, config)
    make = LibraryTokenizer if model is None else partial(SentencePieceTokenizer, model=model)
    settings = with_end_token(name, lasting(settings), backend)
    generation = read_generation(location, config)
    tokenizer = make(name, backend, settings, generation)
    pad, suffix = config.get("pad_token_id"), list(tokenizer.suffix)
    if suffix[-1:] == [pad] and "ForSequenceClassification" in str(config.get("architectures")):
        # transformers classifies by the last token that is not padding, and fleetx by the last.
        while suffix[-1:] == [pad]:
            suffix.pop()
        frame(backend, tokenizer.prefix, suffix)
        tokenizer = make(name, backend, settings, generation)
    return ByteTokenizer() if _is_plain_bytes(tokenizer) else tokenizer


def _find_source(location: str) -> Path:
    """The file with the vocabulary."""
    try:
        return find_file(location, "tokenizer.json")
    except MissingFileError:
        if not (lacks_file(location, "vocab.json") or lacks_file(location, "merges.txt")):
            return find_file(location, "vocab.json")
        if model := optional_file(location, "tokenizer.model"):
            return model
        raise


def _from_gguf(name: str, path: Path) -> Tokenizer:
    from fleetx.data.tokenizers.gguf_vocabulary import read_vocabulary  # it compiles its rules

    backend, settings, ends = read_vocabulary(read_header(path))
    frame_as_set(backend, settings)
    settings = with_end_token(name, lasting(settings), backend)
    end = backend.token_to_id(settings["eos_token"])
    generation = {"eos_token_id": [end, *ends]} if ends else {}
    tokenizer = LibraryTokenizer(name, backend, settings, generation)
    return ByteTokenizer() if _is_plain_bytes(tokenizer) else tokenizer


def _from_json(location: str, path: Path, settings: Settings) -> tokenizers.Tokenizer:
    text = read_text(path, MAX_JSON, "a tokenizer", "utf-8")  # the library writes no other
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{path} is not a tokenizer.json: {first_line(error)}") from None
    is_own = any(Path(location, x).expanduser().exists() for x in _OWN_FOLDERS)
    if is_own and [*settings] == ["eos_token"]:
        backend.post_processor = None  # the release that stored just this key trained without BOS
    else:
        add_tokens(location, backend, settings)
    return backend


def _from_vocabulary(location: str, settings: Settings, config: Settings) -> tokenizers.Tokenizer:
    """Without a tokenizer.json, the settings say how to split and frame a text."""
    files = [str(find_file(location, name)) for name in ("vocab.json", "merges.txt")]
    try:
        backend = byte_level(tokenizers.models.BPE.from_file(*files))
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{location}: not a GPT-2 vocabulary: {first_line(error)}") from None
    add_tokens(location, backend, settings)
    adds_space = bool(settings.get("add_prefix_space"))
    if "qwen" in (kind := _class_of(settings, config)):
        is_qwen35 = "qwen3_5" in f"{kind} {config.get('model_type')}"
        words = QWEN35_WORDS if is_qwen35 else QWEN2_WORDS
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = split_then_bytes(words, adds_space)
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=adds_space)
    frame_as_set(backend, settings)
    return backend


def _from_sentencepiece(
    location: str, model: Model, settings: Settings, config: Settings
) -> tokenizers.Tokenizer:
    """As transformers' classes do, it finds the added tokens before it normalizes the text."""
    if settings.get("add_prefix_space") is False:
        model.normalizer.add_dummy_prefix = False
    backend = sentencepiece_model.as_backend(model, settings.get("legacy") is False)
    add_tokens(location, backend, settings, normalized=False)
    sentencepiece_model.add_symbols(backend, model)
    has_bos = bool(_STARTS_WITH_BOS.search(_class_of(settings, config)))
    frame_as_set(backend, {"add_bos_token": has_bos} | settings)
    return backend


def _class_of(settings: Settings, config: Settings) -> str:
    return str(settings.get("tokenizer_class") or config.get("model_type")).lower()


def _without_image_token(
    name: str, backend: tokenizers.Tokenizer, settings: Settings, config: Settings
) -> tuple[tokenizers.Tokenizer, Settings]:
    """A text model may share its tokenizer with a vision model, and lack a row for that token."""
    token = settings.get("image_token")
    id_ = backend.token_to_id(token) if isinstance(token, str) else None
    if id_ != config.get("vocab_size") or id_ != backend.get_vocab_size() - 1:
        return backend, settings
    log.info(f"{name}: the token {token} is left out, since the model has no embedding for it")
    definition = json.loads(backend.to_str())
    definition["added_tokens"] = [x for x in definition["added_tokens"] if x["id"] != id_]
    return tokenizers.Tokenizer.from_str(json.dumps(definition)), _without(settings, token)


def _without(settings: Any, token: Any) -> Any:
    if isinstance(settings, dict):
        return {key: _without(x, token) for key, x in settings.items() if x != token}
    return [x for x in settings if x != token] if isinstance(settings, list) else settings


def _is_plain_bytes(tokenizer: LibraryTokenizer) -> bool:
    """Whether it is the byte tokenizer, as `convert` wrote it."""
    plain = ByteTokenizer()
    if tokenizer.vocab_size != plain.vocab_size or tokenizer.vocabulary() != plain.vocabulary():
        return False
    around = tokenizer.prefix + tokenizer.suffix
    has_more = around or len(tokenizer.end_ids) > 1 or tokenizer.chat_template
    return not has_more and tokenizer.encode([PROBE])[0].tolist() == [*PROBE.encode()]
