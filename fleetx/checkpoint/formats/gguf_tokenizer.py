"""A tokenizer in GGUF's keys. llama.cpp has its own code for byte-level BPE and SentencePiece."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import gguf
import tokenizers
from gguf import TokenType
from tokenizers import normalizers, pre_tokenizers

from fleetx.common.errors import InputError
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.data.tokenizers.library import FALLBACK_BYTES, ByteTokenizer, LibraryTokenizer
from fleetx.data.tokenizers.pipelines import (
    GPT2_SPLITTER,
    PROBE,
    QWEN2_SPLITTER,
    QWEN2_WORDS,
    is_byte_level,
    split_then_bytes,
    splits_like,
)

Definition = dict[str, Any]  # a tokenizer.json

_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_SPLITTER = split_then_bytes(QWEN2_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|"))


class _Rule(NamedTuple):
    splitter: pre_tokenizers.PreTokenizer
    ignores_merges: bool = False  # for a word that is in the vocabulary


# llama.cpp's names for the ways in which it can split a text into words.
_RULES = {
    "gpt-2": _Rule(GPT2_SPLITTER),
    "smollm": _Rule(pre_tokenizers.Sequence([pre_tokenizers.Digits(True), GPT2_SPLITTER])),
    "llama-bpe": _Rule(_LLAMA3_SPLITTER, ignores_merges=True),
    "dbrx": _Rule(_LLAMA3_SPLITTER),
    "qwen2": _Rule(QWEN2_SPLITTER),
    "tekken": _Rule(split_then_bytes(_TEKKEN_WORDS), ignores_merges=True),
}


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
    elif rule == "tekken":
        yield (
            f"llama.cpp's rule tekken splits words at combining marks, unlike {name}, so text in "
            "scripts such as Devanagari would get other tokens"
        )
    for added in definition["added_tokens"]:
        if added["lstrip"] or added["rstrip"] or added["single_word"]:
            yield f"GGUF cannot store how {name} treats the text beside {added['content']!r}"
            break
    if tokenizer.backend.encode_special_tokens:
        yield f"GGUF cannot store that {name} takes special tokens in a text for plain text"
    if len(tokenizer.prefix) > 1:
        yield f"GGUF stores one token that starts a text, and {name} has {len(tokenizer.prefix)}"
    if lost := [repr(tokenizer.backend.id_to_token(end)) for end in tokenizer.end_ids[3:]]:
        yield f"GGUF stores three end tokens, so generation might not stop at {', '.join(lost)}"


def add_tokenizer(writer: gguf.GGUFWriter, given: Tokenizer, rows: int) -> None:
    tokenizer, definition = _runnable(given)
    model = definition["model"]
    known = {number: token for token, number in tokenizer.vocabulary().items()}
    tokens = [known.get(number, f"[PAD{number}]") for number in range(rows)]
    types = [TokenType.NORMAL if number in known else TokenType.UNUSED for number in range(rows)]
    for added in definition["added_tokens"]:
        types[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    if is_byte_level(definition):
        _add_byte_level(writer, tokenizer, definition)
    else:
        _add_sentencepiece(writer, tokenizer, model, tokens)
        types = [_sentencepiece_type(*pair, model) for pair in zip(tokens, types, strict=True)]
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


def _matching_rule(definition: Definition) -> str | None:
    """llama.cpp's converter knows tokenizers by a hash. This goes by how they split a text."""
    for name, rule in _RULES.items():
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
    return min(_RULES, key=lambda x: len(words ^ set(_RULES[x].splitter.pre_tokenize_str(PROBE))))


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
    added = [token | {"normalized": False} for token in definition["added_tokens"]]
    theirs = tokenizers.Tokenizer.from_str(
        json.dumps(definition | {"added_tokens": added, "pre_tokenizer": None})
    )
    spaces = [normalizers.Prepend(" ")] if _adds_spaces(tokenizer) else []
    theirs.normalizer = normalizers.Sequence([*spaces, normalizers.Replace(" ", "▁")])
    beside_added = [f"{token['content']}{text}" for token in added for text in ("a", " a")]
    for texts, where in (
        (beside_added, "the spaces after special tokens, as in each turn of a chat,"),
        (["a", " a"], "the space at the start of a text"),
        ([PROBE], "some texts"),
    ):
        found = (x.ids for x in theirs.encode_batch(texts, add_special_tokens=False))
        if [*found] != [ids.tolist() for ids in tokenizer.encode(texts)]:
            yield f"llama.cpp would tokenize {where} otherwise than the tokenizer {tokenizer.name}"
            return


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
    start, (end, *other_ends) = tokenizer.prefix, tokenizer.end_ids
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
