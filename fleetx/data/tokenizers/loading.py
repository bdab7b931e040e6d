"""Finds and loads the tokenizer that a name, a folder or a file stands for."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, normalizers, pre_tokenizers, processors

from fleetx.common.console import log
from fleetx.common.errors import InputError, first_line
from fleetx.common.gguf_files import find_gguf
from fleetx.common.gguf_header import read_header
from fleetx.common.hub import MissingFileError, find_file, folder_of, lacks_file, optional_file
from fleetx.common.text import MAX_JSON, read_json_object, read_text
from fleetx.data.tokenizers import sentencepiece_model
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.data.tokenizers.chat_template import ChatTemplate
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
from fleetx.data.tokenizers.pipelines import PROBE, QWEN2_WORDS, QWEN35_WORDS, split_then_bytes
from fleetx.data.tokenizers.sentencepiece_model import Model, read_model
from fleetx.data.tokenizers.sentencepiece_tokenizer import STORED_MODEL, SentencePieceTokenizer

Settings = dict[str, Any]

GPT2 = "openai-community/gpt2"
CHINESE = ("gpt-cpm-large-cn", "gpt-cpm-small-cn-distill")  # PaddleNLP's names
# What `files()` may have
TOKENIZER_FILES = ("tokenizer.json", SETTINGS, GENERATION, SENTENCEPIECE, STORED_MODEL)
# These classes, unless they are told not to.
_STARTS_WITH_BOS = re.compile("llama|gemma|mi[sx]tral")
_OWN_FOLDERS = ("manifest.json", "fleetx.json")  # a checkpoint has one, and an export the other
_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_LOOKS_SPECIAL = re.compile(r"<[|\uff5c]?[\w/\u2581-]+[|\uff5c]>|<\|\w+>|<(?:start|end)_of_\w+>")
_TAG = re.compile(r"\s*(<[^<>\s]+>|\[\S+)")
_NAMED = tuple(f"{x}_token" for x in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_LISTED = ("additional_special_tokens", "extra_special_tokens")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# These are built into the tokenizer.json that we write, or tell how the source was loaded.
_SPENT = (
    *("added_tokens_decoder", "add_bos_token", "add_eos_token", "add_prefix_space", "legacy"),
    *("auto_map", "backend", "tokenizer_file", "name_or_path", "is_local", "local_files_only"),
)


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
    settings, config = _read_settings(location), _read_object(location, "config.json")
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
    settings = _with_end_token(name, _lasting(settings), backend)
    generation = _read_generation(location, config)
    tokenizer = make(name, backend, settings, generation)
    pad, suffix = config.get("pad_token_id"), list(tokenizer.suffix)
    if suffix[-1:] == [pad] and "ForSequenceClassification" in str(config.get("architectures")):
        # transformers classifies by the last token that is not padding, and fleetx by the last.
        while suffix[-1:] == [pad]:
            suffix.pop()
        _frame(backend, tokenizer.prefix, suffix)
        tokenizer = make(name, backend, settings, generation)
    return ByteTokenizer() if _is_plain_bytes(tokenizer) else tokenizer


def with_named_template(tokenizer: Tokenizer, name: str) -> Tokenizer:
    """With the template of a Jinja file, a folder or a hub name, and the tokens that it needs."""
    try:
        if isinstance(tokenizer, ChineseTokenizer):
            raise InputError(f"the tokenizer {tokenizer.name} cannot store a template")
        if (path := Path(name).expanduser()).is_file() and path.suffix != ".json":
            source = read_text(path, MAX_JSON, "a chat template")
            if not source.strip():
                raise InputError(f"{name} is empty")
            template, tokens = source, _special_tokens_in(source, tokenizer)
        else:
            lender = load_tokenizer(str(path.parent) if path.is_file() else name)
            if not (template := lender.chat_template):
                raise InputError(f"{name} has no chat template")
            tokens = [token for token in lender.special_tokens() if token in str(template)]
        return ChatTemplate(tokenizer.with_template(template, tokens)).carried()
    except InputError as error:
        raise InputError(f"Model.chat_template: {error}") from None


def _special_tokens_in(source: str, tokenizer: Tokenizer) -> list[str]:
    """Those that look special. If none of them ends an answer, also the tag that does."""
    from fleetx.data.tokenizers.sandbox import compiled  # Jinja is slow to import

    compiled(source)
    tokens = _LOOKS_SPECIAL.findall(source)
    template = ChatTemplate(tokenizer.with_template(source, tokens))
    if template.with_end(template.closing, has_calls=False)[1] is not None:
        return tokens
    tag = _TAG.match(template.closing.strip() or template.after_an_answer)
    return [*tokens, tag[1]] if tag else tokens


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
    _frame_as_set(backend, settings)
    settings = _with_end_token(name, _lasting(settings), backend)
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
        _add_tokens(location, backend, settings)
    return backend


def _from_vocabulary(location: str, settings: Settings, config: Settings) -> tokenizers.Tokenizer:
    """Without a tokenizer.json, the settings say how to split and frame a text."""
    files = [str(find_file(location, name)) for name in ("vocab.json", "merges.txt")]
    try:
        backend = byte_level(tokenizers.models.BPE.from_file(*files))
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{location}: not a GPT-2 vocabulary: {first_line(error)}") from None
    _add_tokens(location, backend, settings)
    adds_space = bool(settings.get("add_prefix_space"))
    if "qwen" in (kind := _class_of(settings, config)):
        is_qwen35 = "qwen3_5" in f"{kind} {config.get('model_type')}"
        words = QWEN35_WORDS if is_qwen35 else QWEN2_WORDS
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = split_then_bytes(words, adds_space)
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=adds_space)
    _frame_as_set(backend, settings)
    return backend


def _from_sentencepiece(
    location: str, model: Model, settings: Settings, config: Settings
) -> tokenizers.Tokenizer:
    """As transformers' classes do, it finds the added tokens before it normalizes the text."""
    if settings.get("add_prefix_space") is False:
        model.normalizer.add_dummy_prefix = False
    backend = sentencepiece_model.as_backend(model, settings.get("legacy") is False)
    _add_tokens(location, backend, settings, normalized=False)
    sentencepiece_model.add_symbols(backend, model)
    has_bos = bool(_STARTS_WITH_BOS.search(_class_of(settings, config)))
    _frame_as_set(backend, {"add_bos_token": has_bos} | settings)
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


def _with_end_token(name: str, settings: Settings, backend: tokenizers.Tokenizer) -> Settings:
    for token in filter(None, (settings.get("eos_token"), *_END_TOKENS)):
        if backend.token_to_id(token) is not None:
            # GPT-2's files name no token, and its class gives this one all three roles.
            is_gpt2 = token == END_OF_TEXT and "eos_token" not in settings
            roles = ("bos_token", "unk_token") if is_gpt2 else ()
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


def _read_object(location: str, name: str) -> Settings:
    """Empty if the folder or hub repository lacks that file."""
    return read_json_object(path) if (path := optional_file(location, name)) else {}


def _read_settings(location: str) -> Settings:
    """tokenizer_config.json, with what older and newer versions keep in files of their own."""
    settings = _read_object(location, SETTINGS)
    if "added_tokens_decoder" not in settings:
        settings |= _read_object(location, "special_tokens_map.json")
        added = _read_object(location, "added_tokens.json").items()
        specials = {_content(token) for token in _special_tokens(settings)}
        if added:
            settings["added_tokens_decoder"] = {
                number: {"content": x, "special": x in specials, "normalized": x not in specials}
                for x, number in added
            }
    files = {"default": optional_file(location, "chat_template.jinja")}
    files |= {x.stem: x for x in folder_of(location).glob("additional_chat_templates/*.jinja")}
    templates = {
        x: read_text(path, MAX_JSON, "a chat template") for x, path in files.items() if path
    }
    if templates:
        named = [{"name": name, "template": text} for name, text in sorted(templates.items())]
        settings["chat_template"] = templates["default"] if [*templates] == ["default"] else named
    return settings


def _read_generation(location: str, config: Settings) -> Settings:
    """Without generation_config.json, the end tokens are those of the model's `config`."""
    ends, text_model = config.get("eos_token_id"), config.get("text_config")
    if ends is None and isinstance(text_model, dict):  # of a vision checkpoint
        ends = text_model.get("eos_token_id")
    fallback = {"eos_token_id": ends} if isinstance(ends, list) else {}
    generation = _read_object(location, GENERATION) or fallback
    ends = generation.get("eos_token_id")
    for end in ends if isinstance(ends, list) else [ends]:
        if end is not None and type(end) is not int:
            raise InputError(f"{location}: eos_token_id has {end!r}, which is no token id")
    return generation


def _add_tokens(
    location: str, backend: tokenizers.Tokenizer, settings: Settings, **flags: bool
) -> None:
    """Those that the settings list, and their special tokens. `flags` replace their own."""
    try:
        listed = {int(key): x for key, x in settings.get("added_tokens_decoder", {}).items()}
        for number, token in sorted(listed.items()):
            backend.add_tokens([_added(token, **flags)])
            if (found := backend.token_to_id(token["content"])) != number:
                raise InputError(
                    f"{location}: the added token {token['content']!r} should have the id "
                    f"{number}, but the vocabulary gives it {found}"
                )
        known = {token.content for token in backend.get_added_tokens_decoder().values()}
        new = (token for token in _special_tokens(settings) if _content(token) not in known)
        backend.add_tokens([_added(token, special=True, **flags) for token in new])
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(f"{location}: the added tokens of {SETTINGS} are not valid") from None


def _frame_as_set(backend: tokenizers.Tokenizer, settings: Settings) -> None:
    kinds = [x for x in ("bos_token", "eos_token") if settings.get(f"add_{x}") and settings.get(x)]
    if ids := {kind: [backend.token_to_id(_content(settings[kind]))] for kind in kinds}:
        _frame(backend, ids.get("bos_token", []), ids.get("eos_token", []))


def _frame(backend: tokenizers.Tokenizer, prefix: Sequence[int], suffix: Sequence[int]) -> None:
    """Makes it put these around each text."""
    tokens = {id_: backend.id_to_token(id_) for id_ in (*prefix, *suffix)}
    single = [*map(tokens.get, prefix), "$A", *map(tokens.get, suffix)]
    specials = [(token, id_) for id_, token in tokens.items()]
    backend.post_processor = processors.TemplateProcessing(single, special_tokens=specials)


def _lasting(settings: Settings) -> Settings:
    """What is to be stored with the finished tokenizer, with its tokens as plain text."""
    kept = {key: x for key, x in settings.items() if key not in _SPENT + _NAMED}
    kept |= {key: _content(settings[key]) for key in _NAMED if settings.get(key)}
    lists = (key for key in _LISTED if isinstance(settings.get(key), list))
    return kept | {key: [_content(token) for token in settings[key]] for key in lists}


def _special_tokens(settings: Settings) -> Iterator[Any]:
    yield from filter(None, map(settings.get, _NAMED))
    for listed in map(settings.get, _LISTED):
        if isinstance(listed, dict | list):
            yield from listed.values() if isinstance(listed, dict) else listed


def _content(token: Any) -> str:
    return str(token.get("content") if isinstance(token, dict) else token)


def _added(token: Any, **flags: bool) -> AddedToken:
    own = {key: token[key] for key in _FLAGS if isinstance(token, dict) and key in token}
    return AddedToken(_content(token), **own | flags)
