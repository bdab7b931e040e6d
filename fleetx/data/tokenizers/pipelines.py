"""The steps around a vocabulary: normalizing, splitting into words, and decoding."""

import json
from collections.abc import Mapping
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers

QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The usual ways to split a text into words all differ on this one.
PROBE = "It's 12345 km,  7 (or 80%) I'LL say!\n\n\tcamelCase(x);\r\n  café 中文。 3.14 a_b/c \n"


def is_byte_level(definition: Mapping[str, Any]) -> bool:
    return '"ByteLevel"' in json.dumps(definition.get("pre_tokenizer"))


def merges_of(model: Mapping[str, Any]) -> list[list[str]]:
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]


def split_then_bytes(words: str, adds_space: bool = False) -> pre_tokenizers.PreTokenizer:
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=adds_space, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(words), "isolated"), as_bytes])


def follow_class(backend: Tokenizer, settings: Mapping[str, Any]) -> None:
    """For these classes, transformers 5 takes only the vocabulary from tokenizer.json."""
    name = str(settings.get("tokenizer_class")).removesuffix("Fast")
    adds_space = settings.get("add_prefix_space")
    if type(backend.model).__name__ != "BPE":
        return
    if name == "GPT2Tokenizer":
        backend.normalizer, backend.decoder = None, decoders.ByteLevel()
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(adds_space))
    elif name == "Qwen2Tokenizer":
        backend.normalizer, backend.decoder = normalizers.NFC(), decoders.ByteLevel()
        backend.pre_tokenizer = split_then_bytes(QWEN2_WORDS, bool(adds_space))
    elif name == "LlamaTokenizer" and "ByteLevel" not in repr(backend.pre_tokenizer):
        scheme = "never" if adds_space is False else "always" if settings.get("legacy") else "first"
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * (scheme != "never"))


def splits_as_qwen2(backend: Tokenizer) -> bool:
    words = backend.pre_tokenizer and backend.pre_tokenizer.pre_tokenize_str(PROBE)
    return bool(words == split_then_bytes(QWEN2_WORDS).pre_tokenize_str(PROBE))
