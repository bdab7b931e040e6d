"""The files beside a vocabulary, which name its special tokens and say how to frame a text."""

from collections.abc import Iterator, Sequence
from typing import Any

import tokenizers
from tokenizers import AddedToken, processors

from fleetx.common.errors import InputError
from fleetx.common.hub import folder_of, optional_file
from fleetx.common.text import MAX_JSON, read_json_object, read_text
from fleetx.data.tokenizers.library import END_OF_TEXT, GENERATION, SETTINGS

Settings = dict[str, Any]

_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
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
    ends, text_model = config.get("eos_token_id"), config.get("text_config")
    if ends is None and isinstance(text_model, dict):  # of a vision checkpoint
        ends = text_model.get("eos_token_id")
    fallback = {"eos_token_id": ends} if isinstance(ends, list) else {}
    generation = read_object(location, GENERATION) or fallback
    ends = generation.get("eos_token_id")
    for end in ends if isinstance(ends, list) else [ends]:
        if end is not None and type(end) is not int:
            raise InputError(f"{location}: eos_token_id has {end!r}, which is no token id")
    return generation


def with_end_token(name: str, settings: Settings, backend: tokenizers.Tokenizer) -> Settings:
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


def add_tokens(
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


def frame_as_set(backend: tokenizers.Tokenizer, settings: Settings) -> None:
    kinds = [x for x in ("bos_token", "eos_token") if settings.get(f"add_{x}") and settings.get(x)]
    if ids := {kind: [backend.token_to_id(_content(settings[kind]))] for kind in kinds}:
        frame(backend, ids.get("bos_token", []), ids.get("eos_token", []))


def frame(backend: tokenizers.Tokenizer, prefix: Sequence[int], suffix: Sequence[int]) -> None:
    """Makes it put these around each text."""
    tokens = {id_: backend.id_to_token(id_) for id_ in (*prefix, *suffix)}
    single = [*map(tokens.get, prefix), "$A", *map(tokens.get, suffix)]
    specials = [(token, id_) for id_, token in tokens.items()]
    backend.post_processor = processors.TemplateProcessing(single, special_tokens=specials)


def lasting(settings: Settings) -> Settings:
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
