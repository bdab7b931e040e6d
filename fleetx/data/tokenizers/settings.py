"""The files that transformers reads beside a vocabulary: special tokens, templates, end tokens."""

from collections.abc import Iterator
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers, processors

from fleetx.common.errors import InputError
from fleetx.common.hub import folder_of, optional_file
from fleetx.common.text import MAX_JSON, read_json_object, read_text
from fleetx.data.tokenizers.library import GENERATION, SETTINGS
from fleetx.data.tokenizers.pipelines import QWEN2_WORDS, split_then_bytes

Settings = dict[str, Any]

_NAMED = tuple(f"{x}_token" for x in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_LISTED = ("additional_special_tokens", "extra_special_tokens")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# These are built into the tokenizer.json that we write, or tell how the source was loaded.
_SPENT = (
    *("added_tokens_decoder", "add_bos_token", "add_eos_token", "add_prefix_space", "legacy"),
    *("auto_map", "backend", "tokenizer_file", "name_or_path", "is_local", "local_files_only"),
)


def read_object(location: str, name: str) -> Settings:
    """Empty if the folder or hub repository lacks that file."""
    return read_json_object(path) if (path := optional_file(location, name)) else {}


def read_settings(location: str) -> Settings:
    """tokenizer_config.json, with what older and newer versions keep in files of their own."""
    settings = read_object(location, SETTINGS)
    if "added_tokens_decoder" not in settings:
        settings |= read_object(location, "special_tokens_map.json")
        added = read_object(location, "added_tokens.json").items()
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


def read_generation(location: str, config: Settings) -> Settings:
    """Without generation_config.json, the end tokens are those of the model's `config`."""
    ends = config.get("eos_token_id")
    fallback = {"eos_token_id": ends} if isinstance(ends, list) else {}
    generation = read_object(location, GENERATION) or fallback
    ends = generation.get("eos_token_id")
    for end in ends if isinstance(ends, list) else [ends]:
        if end is not None and type(end) is not int:
            raise InputError(f"{location}: eos_token_id has {end!r}, which is no token id")
    return generation


def add_tokens(location: str, backend: Tokenizer, settings: Settings) -> None:
    """Those that the settings list, and their special tokens."""
    try:
        listed = {int(key): x for key, x in settings.get("added_tokens_decoder", {}).items()}
        for number, token in sorted(listed.items()):
            backend.add_tokens([_added(token, special=False)])
            if (found := backend.token_to_id(token["content"])) != number:
                raise InputError(
                    f"{location}: the added token {token['content']!r} should have the id "
                    f"{number}, but the vocabulary gives it {found}"
                )
        known = {token.content for token in backend.get_added_tokens_decoder().values()}
        new = (token for token in _special_tokens(settings) if _content(token) not in known)
        backend.add_tokens([_added(token, special=True) for token in new])
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(f"{location}: the added tokens of {SETTINGS} are not valid") from None


def add_splitting(backend: Tokenizer, settings: Settings, config: Settings) -> None:
    """For a vocabulary without tokenizer.json, which would say how to split a text into words."""
    adds_space = bool(settings.get("add_prefix_space"))
    if "qwen" in str(settings.get("tokenizer_class") or config.get("model_type")).lower():
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = split_then_bytes(QWEN2_WORDS, adds_space)
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=adds_space)


def add_template(backend: Tokenizer, settings: Settings) -> None:
    """For a vocabulary without tokenizer.json, which would say what surrounds a text."""
    start, end = (
        [token]
        if settings.get(f"add_{kind}_token") and (token := settings.get(f"{kind}_token"))
        else []
        for kind in ("bos", "eos")
    )
    if tokens := [_content(token) for token in start + end]:
        specials = [(token, backend.token_to_id(token)) for token in dict.fromkeys(tokens)]
        single = [*tokens[: len(start)], "$A", *tokens[len(start) :]]
        backend.post_processor = processors.TemplateProcessing(single, special_tokens=specials)


def lasting(settings: Settings) -> Settings:
    """What is to be stored with the finished tokenizer, with its tokens as plain text."""
    kept = {
        key: value for key, value in settings.items() if key not in _SPENT and key not in _NAMED
    }
    kept |= {key: _content(settings[key]) for key in _NAMED if settings.get(key)}
    lists = (key for key in _LISTED if isinstance(settings.get(key), list))
    return kept | {key: [_content(token) for token in settings[key]] for key in lists}


def _special_tokens(settings: Settings) -> Iterator[Any]:
    yield from filter(None, map(settings.get, _NAMED))
    for listed in map(settings.get, _LISTED):
        yield from (
            listed.values()
            if isinstance(listed, dict)
            else listed
            if isinstance(listed, list)
            else ()
        )


def _content(token: Any) -> str:
    return str(token.get("content") if isinstance(token, dict) else token)


def _added(token: Any, special: bool) -> AddedToken:
    flags = {key: token[key] for key in _FLAGS if isinstance(token, dict) and key in token}
    return AddedToken(_content(token), **flags | ({"special": True} if special else {}))
