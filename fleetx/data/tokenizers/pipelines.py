"""The steps before a vocabulary, which normalize a text and split it into words."""

import json
from collections.abc import Mapping
from itertools import product
from typing import Any

from tokenizers import Regex, Tokenizer, pre_tokenizers

QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Combining marks belong to their word.
QWEN35_WORDS = QWEN2_WORDS.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
_PIECES = (
    *("the", "Cat", "USA", "'s", "'LL", "'", "é", "Жук", "中文", "かな", "한글", "हिन्दी", "🙂"),
    *("7", "1234567", "½", " ", "  ", " " * 9, "\t", "\n", "\n\n", "\r\n", "\u00a0"),
    *(".", "...", ",", "(", "/", "_", "-", "$", "+", "。"),
)
# Each kind of character beside each other, so that two ways to split a text differ on this one.
PROBE = "".join(first + second for first, second in product(_PIECES, repeat=2))


def split_then_bytes(words: str, adds_space: bool = False) -> pre_tokenizers.PreTokenizer:
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=adds_space, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(words), "isolated"), as_bytes])


GPT2_SPLITTER = pre_tokenizers.ByteLevel(add_prefix_space=False)
QWEN2_SPLITTER, QWEN35_SPLITTER = map(split_then_bytes, (QWEN2_WORDS, QWEN35_WORDS))


def is_byte_level(definition: Mapping[str, Any]) -> bool:
    """Whether this tokenizer.json has BPE on bytes, as GPT-2's has."""
    has_bytes = '"ByteLevel"' in json.dumps(definition.get("pre_tokenizer"))
    return has_bytes and definition["model"]["type"] == "BPE"


def splits_like(definition: Mapping[str, Any], splitter: pre_tokenizers.PreTokenizer) -> bool:
    """Whether this is byte-level BPE whose ids stay if `splitter` replaces its first steps.

    Unicode's composed form (NFC) passes for no step: nearly all text is in that form already.
    """
    model, normalizer = definition["model"], definition["normalizer"]
    if not is_byte_level(definition) or model["end_of_word_suffix"]:
        return False
    steps = normalizer.get("normalizers", [normalizer]) if normalizer else []
    if model["continuing_subword_prefix"] or any(step["type"] != "NFC" for step in steps):
        return False
    bare = {"model": {"type": "BPE", "vocab": {}, "merges": []}}
    own = Tokenizer.from_str(json.dumps(bare | {"pre_tokenizer": definition["pre_tokenizer"]}))
    ours, theirs = (
        [word for word, _ in x.pre_tokenize_str(PROBE)] for x in (own.pre_tokenizer, splitter)
    )
    return ours == theirs if model["merges"] else "".join(ours) == "".join(theirs)
