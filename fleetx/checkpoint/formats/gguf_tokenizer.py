"""A tokenizer in GGUF's keys. llama.cpp has its own code for byte-level BPE and SentencePiece."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import gguf
import tokenizers
from gguf import TokenType
from tokenizers import normalizers

from fleetx.common.errors import InputError
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.data.tokenizers.chat_template import ChatTemplate
from fleetx.data.tokenizers.gguf_vocabulary import (
    KNOWN_ENDS,
    NOT_STRIPPING,
    RULES,
    SHOWN_SPECIALS,
    STRIPPING_NAME,
)
from fleetx.data.tokenizers.library import FALLBACK_BYTES, ByteTokenizer, LibraryTokenizer
from fleetx.data.tokenizers.pipelines import PROBE, is_byte_level, splits_like

Definition = dict[str, Any]  # a tokenizer.json


def tokenizer_differences(given: Tokenizer) -> Iterator[str]:
    """How llama.cpp would tokenize or stop otherwise, each as a clause."""
    tokenizer, definition = _runnable(given)
    name = f"the tokenizer {tokenizer.name}"
    if not is_byte_level(definition):
        yield from _sentencepiece_differences(tokenizer, definition)
    elif not (rule := _matching_rule(definition)):
        yield (
            f"llama.cpp has no rule that splits text as {name} does, so some texts would get "
            f"other tokens under the nearest, {_nearest_rule(tokenizer)}"
        )
    elif RULES[rule].splits_at_marks:
        yield (
            f"llama.cpp's rule {rule} splits words at combining marks, unlike {name}, so text in "
            "scripts such as Devanagari would get other tokens"
        )
    may_strip = _strips_by_name(tokenizer)
    for added in definition["added_tokens"]:
        if added["lstrip"] or (added["rstrip"] and not may_strip) or added["single_word"]:
            yield f"GGUF cannot store how {name} treats the text beside {added['content']!r}"
            break
    if tokenizer.backend.encode_special_tokens:
        yield f"GGUF cannot store that {name} takes special tokens in a text for plain text"
    if len(tokenizer.prefix) > 1:
        yield f"GGUF stores one token that starts a text, and {name} has {len(tokenizer.prefix)}"
    unstored = map(tokenizer.spelling, _end_ids(tokenizer)[3:])
    if lost := [repr(end) for end in unstored if end not in KNOWN_ENDS]:
        yield f"GGUF stores three end tokens, so generation might not stop at {', '.join(lost)}"


def name_for(given: Tokenizer, name: str) -> str:
    """The model's name, changed where llama.cpp would draw a wrong conclusion from it."""
    if not (isinstance(given, LibraryTokenizer) and _strips_by_name(given)):
        return STRIPPING_NAME.sub(r"\1 \2", name)
    return name if STRIPPING_NAME.search(name) else f"{name} (Phi-3 tokenizer)"


def add_tokenizer(writer: gguf.GGUFWriter, given: Tokenizer, rows: int) -> None:
    tokenizer, definition = _runnable(given)
    model = definition["model"]
    known = {number: token for token, number in tokenizer.vocabulary().items()}
    tokens = [known.get(number, f"[PAD{number}]") for number in range(rows)]
    types = [TokenType.NORMAL if number in known else TokenType.UNUSED for number in range(rows)]
    for added in definition["added_tokens"]:
        is_hidden = added["special"] and added["content"] not in SHOWN_SPECIALS
        types[added["id"]] = TokenType.CONTROL if is_hidden else TokenType.USER_DEFINED
    if is_byte_level(definition):
        _add_byte_level(writer, tokenizer, definition)
    else:
        _add_sentencepiece(writer, tokenizer, model, tokens)
        types = [_sentencepiece_type(*pair, model) for pair in zip(tokens, types, strict=True)]
        # llama.cpp matches and prints a user-defined token as it is spelt, and a normal one's ▁
        # as a space.
        merged = {"".join(pair) for pair in model["merges"]}
        for number in _spaced_symbols(tokenizer, definition):
            tokens[number] = tokens[number].replace("▁", " ")
        for number, token in enumerate(tokens):
            if types[number] == TokenType.USER_DEFINED and "▁" in token and token in merged:
                types[number] = TokenType.NORMAL
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    _add_special_tokens(writer, tokenizer)


def _runnable(given: Tokenizer) -> tuple[LibraryTokenizer, Definition]:
    tokenizer = given.as_library() if isinstance(given, ByteTokenizer) else given
    if isinstance(tokenizer, LibraryTokenizer):
        model = (definition := tokenizer.definition())["model"]
        if is_byte_level(definition) or (model["type"] == "BPE" and model["byte_fallback"]):
            return tokenizer, definition
    raise InputError(
        f"llama.cpp cannot run the tokenizer {given.name}; it takes byte-level BPE, and "
        "SentencePiece's BPE with byte fallback"
    )


def _strips_by_name(tokenizer: LibraryTokenizer) -> bool:
    added = tokenizer.backend.get_added_tokens_decoder().values()
    stripping = {token.content for token in added if token.rstrip}
    return "</s>" in stripping and {x.content for x in added} - stripping == NOT_STRIPPING


def _end_ids(tokenizer: LibraryTokenizer) -> list[int]:
    """With those that end a turn. The first three are stored, so any that it knows go last."""
    ends = [*tokenizer.end_ids]
    if tokenizer.chat_template:
        with suppress(InputError):  # llama.cpp may still be able to render it
            ends = [*ChatTemplate(tokenizer).end_tokens.values()]
    if len(ends) > 3:
        ends[1:] = sorted(ends[1:], key=lambda end: tokenizer.spelling(end) in KNOWN_ENDS)
    return ends


def _matching_rule(definition: Definition) -> str | None:
    """llama.cpp's converter knows tokenizers by a hash. This goes by how they split a text."""
    for name, rule in RULES.items():
        if splits_like(definition, rule.splitter) and (
            rule.ignores_merges == definition["model"]["ignore_merges"]
            or _merges_reach_all_tokens(definition)
        ):
            return name
    return None


def _merges_reach_all_tokens(definition: Definition) -> bool:
    model, added = definition["model"], {x["content"] for x in definition["added_tokens"]}
    bpe = tokenizers.models.BPE(model["vocab"], [tuple(pair) for pair in model["merges"]])
    return all(len(bpe.tokenize(token)) == 1 for token in model["vocab"].keys() - added)


def _nearest_rule(tokenizer: LibraryTokenizer) -> str:
    words = set(tokenizer.backend.pre_tokenizer.pre_tokenize_str(PROBE))
    return min(RULES, key=lambda x: len(words ^ set(RULES[x].splitter.pre_tokenize_str(PROBE))))


def _add_byte_level(
    writer: gguf.GGUFWriter, tokenizer: LibraryTokenizer, definition: Definition
) -> None:
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_matching_rule(definition) or _nearest_rule(tokenizer))
    # It refuses a file without merges, and no text has these two pieces.
    writer.add_token_merges([" ".join(pair) for pair in definition["model"]["merges"]] or ["▁ ▁"])


def _sentencepiece_differences(
    tokenizer: LibraryTokenizer, definition: Definition
) -> Iterator[str]:
    """llama.cpp puts a space before each stretch between added tokens, or before none."""
    spaced, model = _spaced_symbols(tokenizer, definition), definition["model"]
    added = [x | {"normalized": x["id"] in spaced} for x in definition["added_tokens"]]
    steps = {
        "added_tokens": added,
        "pre_tokenizer": None,
        "model": model | {"ignore_merges": False},
    }
    theirs = tokenizers.Tokenizer.from_str(json.dumps(definition | steps))
    merged = {"".join(pair) for pair in model["merges"]}
    unmerged = [x for x in model["vocab"] if x not in merged] if model["ignore_merges"] else []
    spaces = [normalizers.Prepend(" ")] if _adds_spaces(tokenizer) else []
    theirs.normalizer = normalizers.Sequence([*spaces, normalizers.Replace(" ", "▁")])
    beside_added = [f"{token['content']}{text}" for token in added for text in ("a", " a")]
    for texts, where in (
        (beside_added, "the spaces after special tokens, as in each turn of a chat,"),
        (["a", " a"], "the space at the start of a text"),
        ([PROBE, *unmerged], "some texts"),
    ):
        found = (x.ids for x in theirs.encode_batch(texts, add_special_tokens=False))
        if [*found] != [ids.tolist() for ids in tokenizer.encode(texts)]:
            yield f"llama.cpp would tokenize {where} otherwise than the tokenizer {tokenizer.name}"
            return


def _spaced_symbols(tokenizer: LibraryTokenizer, definition: Definition) -> set[int]:
    """The added tokens whose ▁ matches a space."""
    added = () if _adds_spaces(tokenizer) else definition["added_tokens"]
    return {x["id"] for x in added if x["normalized"] and not x["special"] and "▁" in x["content"]}


def _adds_spaces(tokenizer: LibraryTokenizer) -> bool:
    """Some add one only at the start of a text. For a chat model, its turns matter more."""
    before = tokenizer.spelling(tokenizer.end_of_text) if tokenizer.chat_template else ""
    return any(tokenizer.spelling(x).startswith("▁") for x in tokenizer.encode([f"{before}a"])[0])


def _add_sentencepiece(
    writer: gguf.GGUFWriter, tokenizer: LibraryTokenizer, model: dict[str, Any], tokens: list[str]
) -> None:
    merges = model["merges"]
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    writer.add_add_space_prefix(_adds_spaces(tokenizer))


def _sentencepiece_type(token: str, usual: TokenType, model: dict[str, Any]) -> TokenType:
    if token in FALLBACK_BYTES:
        return TokenType.BYTE
    return TokenType.UNKNOWN if token == model["unk_token"] else usual


def _add_special_tokens(writer: gguf.GGUFWriter, tokenizer: LibraryTokenizer) -> None:
    start, (end, *other_ends) = tokenizer.prefix, _end_ids(tokenizer)
    writer.add_add_bos_token(bool(start))
    writer.add_add_eos_token(False)
    writer.add_bos_token_id(start[0] if start else tokenizer.start_of_text)
    writer.add_eos_token_id(end)
    for add, token in zip(
        (writer.add_eot_token_id, writer.add_eom_token_id), other_ends, strict=False
    ):
        add(token)
    for kind, add in (("pad", writer.add_pad_token_id), ("unk", writer.add_unk_token_id)):
        if (number := tokenizer.id_of(kind)) is not None:
            add(number)
    if template := tokenizer.settings.get("chat_template"):
        writer.add_chat_template(template)
