"""A tokenizer in GGUF's keys. llama.cpp has its own code for byte-level BPE and SentencePiece."""

import re
from typing import Any

import gguf
from gguf import TokenType
from tokenizers import pre_tokenizers

from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.data.tokenizers.library import ByteTokenizer, LibraryTokenizer
from fleetx.data.tokenizers.pipelines import (
    PROBE,
    QWEN2_WORDS,
    is_byte_level,
    merges_of,
    split_then_bytes,
)

_GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp's names for the ways in which it can split a text into words.
_SPLITTERS = {
    "gpt-2": _GPT2,
    "smollm": pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), _GPT2]),
    "llama-bpe": split_then_bytes(QWEN2_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")),
    "qwen2": split_then_bytes(QWEN2_WORDS),
    "tekken": split_then_bytes(_TEKKEN_WORDS),
}


def add_tokenizer(writer: gguf.GGUFWriter, given: Tokenizer, rows: int) -> None:
    tokenizer = given.as_library() if isinstance(given, ByteTokenizer) else given
    definition = tokenizer.definition() if isinstance(tokenizer, LibraryTokenizer) else {}
    model, is_bytes = definition.get("model", {}), is_byte_level(definition)
    is_known = model.get("type") == "BPE" and (is_bytes or model["byte_fallback"])
    if not (is_known and isinstance(tokenizer, LibraryTokenizer)):
        raise InputError(
            f"llama.cpp cannot run the tokenizer {given.name}; it takes byte-level BPE, and "
            "SentencePiece's BPE with byte fallback"
        )
    known = {number: token for token, number in tokenizer.vocabulary().items()}
    tokens = [known.get(number, f"[PAD{number}]") for number in range(rows)]
    types = [TokenType.NORMAL if number in known else TokenType.UNUSED for number in range(rows)]
    for added in definition["added_tokens"]:
        types[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    if is_bytes:
        _add_byte_level(writer, tokenizer, definition)
    else:
        _add_sentencepiece(writer, tokenizer, model, tokens)
        types = [_sentencepiece_type(*pair, model) for pair in zip(tokens, types, strict=True)]
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    _add_special_tokens(writer, tokenizer)


def _add_byte_level(
    writer: gguf.GGUFWriter, tokenizer: LibraryTokenizer, definition: dict[str, Any]
) -> None:
    """llama.cpp's converter knows tokenizers by a hash. This goes by how they split a text."""
    words = set(tokenizer.backend.pre_tokenizer.pre_tokenize_str(PROBE))
    misses = {name: len(words ^ set(x.pre_tokenize_str(PROBE))) for name, x in _SPLITTERS.items()}
    nearest = min(misses, key=misses.__getitem__)
    if misses[nearest] or definition["normalizer"] not in (None, {"type": "NFC"}):
        log.warning(
            f"llama.cpp does not prepare text quite as the tokenizer {tokenizer.name} does, so "
            f"some texts will get other tokens; the nearest of its rules is {nearest}"
        )
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(nearest)
    # It refuses a file without merges, and no text has these two pieces.
    writer.add_token_merges([" ".join(pair) for pair in merges_of(definition["model"])] or ["▁ ▁"])


def _add_sentencepiece(
    writer: gguf.GGUFWriter, tokenizer: LibraryTokenizer, model: dict[str, Any], tokens: list[str]
) -> None:
    merges = merges_of(model)
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    writer.add_add_space_prefix(tokens[tokenizer.encode(["a"])[0][0]].startswith("▁"))


def _sentencepiece_type(token: str, usual: TokenType, model: dict[str, Any]) -> TokenType:
    if re.fullmatch(r"<0x[0-9A-F]{2}>", token):
        return TokenType.BYTE
    return TokenType.UNKNOWN if token == model["unk_token"] else usual


def _add_special_tokens(writer: gguf.GGUFWriter, tokenizer: LibraryTokenizer) -> None:
    start, (end, *other_ends) = tokenizer.prefix, tokenizer.end_ids
    if len(start) > 1 or len(other_ends) > 2:
        log.warning("GGUF stores one token that starts a text and three that end it, and no more")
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
