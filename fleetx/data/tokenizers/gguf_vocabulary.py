"""The tokenizer in a GGUF file, as llama.cpp runs it: byte-level BPE, or SentencePiece's BPE."""

import re
from enum import IntEnum
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers

from fleetx.common.errors import InputError, either
from fleetx.common.gguf_header import Header, Keys
from fleetx.data.tokenizers.library import decode_as_written
from fleetx.data.tokenizers.pipelines import (
    GPT2_SPLITTER,
    QWEN2_SPLITTER,
    QWEN2_WORDS,
    QWEN35_SPLITTER,
    split_then_bytes,
)
from fleetx.data.tokenizers.sentencepiece_model import SPACE, merges_by_score, piece_decoder

_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = rf"[^\r\n\p{{L}}\p{{N}}]?(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
_SIGNS_AND_SPACES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_TEKKEN_WORDS = rf"{_CASED_WORD}|\p{{N}}|{_SIGNS_AND_SPACES}"
_O200K_WORDS = rf"{_CASED_WORD}(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{{N}}{{1,3}}|{_SIGNS_AND_SPACES}"
_DEEPSEEK_WORDS = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_DEEPSEEK_SPLITTER = pre_tokenizers.Sequence(
    [
        pre_tokenizers.Split(Regex(r"\p{N}{1,3}"), "isolated"),
        pre_tokenizers.Split(Regex("[\u4e00-\u9fa5\u3040-\u30ff]+"), "isolated"),  # Han and kana
        split_then_bytes(_DEEPSEEK_WORDS),
    ]
)
_LLAMA3_SPLITTER = split_then_bytes(QWEN2_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|"))


class _Rule(NamedTuple):
    splitter: pre_tokenizers.PreTokenizer
    ignores_merges: bool = False  # for a word that is in the vocabulary
    splits_at_marks: bool = False  # llama.cpp does, though the splitter does not


# llama.cpp's names for the ways in which it can split a text into words.
RULES = {
    "gpt-2": _Rule(GPT2_SPLITTER),
    "smollm": _Rule(pre_tokenizers.Sequence([pre_tokenizers.Digits(True), GPT2_SPLITTER])),
    "llama-bpe": _Rule(_LLAMA3_SPLITTER, ignores_merges=True),
    "dbrx": _Rule(_LLAMA3_SPLITTER),
    "qwen2": _Rule(QWEN2_SPLITTER),
    "qwen35": _Rule(QWEN35_SPLITTER),
    "tekken": _Rule(split_then_bytes(_TEKKEN_WORDS), ignores_merges=True, splits_at_marks=True),
    "gpt-4o": _Rule(split_then_bytes(_O200K_WORDS), splits_at_marks=True),
    "deepseek-v3": _Rule(_DEEPSEEK_SPLITTER),
}
# Its further names for those, in files of our families.
_ALIASES = {
    "gpt-2": ("phi-2", "mpt", "olmo", "gigachat", "mellum", "granite-docling"),
    "smollm": ("starcoder", "refact", "minerva-7b"),
    "llama-bpe": ("llama3", "llama-v3", "falcon3", "midm-2.0", "glm4", "lfm2"),
    "dbrx": ("smaug-bpe", "chatglm-bpe"),
    "qwen2": ("deepseek-r1-qwen", "stablelm2", "megrez", "kormo"),
    "tekken": ("pixtral",),
    "gpt-4o": ("llama4", "kanana2"),
}
_READ_RULES = RULES | {alias: RULES[name] for name, own in _ALIASES.items() for alias in own}
_WITH_BOS = ("llama-bpe", "llama3", "llama-v3", "falcon3", "midm-2.0", "lfm2", "tekken", "pixtral")
# llama.cpp stops at these, whatever the file says.
KNOWN_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"),
    *("<end_of_turn>", "<|return|>", "<|call|>", "<eos>", "<turn|>", "<|tool_response>"),
)
# Special tokens that a file marks as user-defined, so that llama.cpp's chat parser sees them.
SHOWN_SPECIALS = {
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    *("<|tool_response>", "<tool_response|>", '<|"|>'),
}
# If a model's name has this, llama.cpp drops the spaces after each added token but these three.
STRIPPING_NAME = re.compile("(phi)-?(3)", re.IGNORECASE)
NOT_STRIPPING = {"<unk>", "<s>", "<|endoftext|>"}
_MODELS = ("gpt2", "llama", "gemma4")  # the last is SentencePiece's BPE with its merges listed
_PADDING = re.compile(r"\[PAD\d+]")  # it stands for a row of the embedding that has no token
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}  # with its spellings
_OTHER_TOKENIZER = "name the original model's tokenizer in Model.tokenizer or --tokenizer"


class _Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4


class Vocabulary(NamedTuple):
    backend: tokenizers.Tokenizer  # it does not yet put any token around a text
    settings: dict[str, Any]  # as in tokenizer_config.json
    end_ids: list[int]  # besides that of eos_token


def has_vocabulary(header: Header) -> bool:
    return "tokenizer.ggml.tokens" in header.values


def read_vocabulary(header: Header) -> Vocabulary:
    keys = header.keys("tokenizer.ggml.")
    model, tokens = keys.get("model", str), [*keys.listed("tokens", str)]
    if model not in _MODELS:
        raise keys.refusal("model", f"it must be {either(_MODELS)}, or else {_OTHER_TOKENIZER}")
    kinds = _for_each_token(keys, "token_type", int, _Kind.NORMAL)
    while tokens and _PADDING.fullmatch(tokens[-1]):
        tokens.pop()
    # A converter may name a token that the model has no row for.
    ids = {role: keys.get(f"{theirs}_token_id", int, -1) for role, theirs in _ROLES.items()}
    named = {f"{role}_token": tokens[n] for role, n in ids.items() if 0 <= n < len(tokens)}
    if model == "gpt2":
        backend = _byte_level(keys, tokens)
    else:
        backend = _sentencepiece(keys, tokens, kinds, named.get("unk_token"))
    strips = bool(STRIPPING_NAME.search(header.keys().get("general.name", str, "")))
    added = _added_tokens(tokens, kinds, {*named.values(), *SHOWN_SPECIALS}, strips)
    backend.add_tokens(added)
    decode_as_written(backend, (token.content for token in added))

    has_bos = model == "llama" or keys.raw("pre") in _WITH_BOS
    settings = named | _templates(header)
    settings["add_bos_token"] = keys.get("add_bos_token", bool, has_bos) or model == "gemma4"
    settings["add_eos_token"] = keys.get("add_eos_token", bool, False)
    ends = [keys.get(f"{role}_token_id", int, None) for role in ("eot", "eom")]
    ends += [backend.token_to_id(token) for token in KNOWN_ENDS]
    others = (x for x in dict.fromkeys(ends) if x not in (None, ids["eos"]))
    return Vocabulary(backend, settings, [*others])


def _for_each_token(keys: Keys, key: str, kind: type, default: object) -> list[Any]:
    count = len(keys.raw("tokens"))
    if len(values := keys.listed(key, kind, [default] * count)) != count:
        raise InputError(f"{keys.path} is damaged: it has {count} tokens, and {len(values)} {key}")
    return [*values]


def _byte_level(keys: Keys, tokens: list[str]) -> tokenizers.Tokenizer:
    if not (rule := _READ_RULES.get(keys.get("pre", str, ""))):
        raise keys.refusal("pre", f"it must split as {either(RULES)}, or else {_OTHER_TOKENIZER}")
    ids = {token: number for number, token in enumerate(tokens)}
    model = tokenizers.models.BPE(ids, _listed_merges(keys, ids), ignore_merges=rule.ignores_merges)
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer, backend.decoder = rule.splitter, tokenizers.decoders.ByteLevel()
    return backend


def _listed_merges(keys: Keys, ids: dict[str, int]) -> list[tuple[str, str]]:
    halves = (merge.partition(" ") for merge in keys.listed("merges", str))
    return [(a, b) for a, _, b in halves if a in ids and b in ids and a + b in ids]


def _sentencepiece(
    keys: Keys, tokens: list[str], kinds: list[int], unknown: str | None
) -> tokenizers.Tokenizer:
    if keys.get("remove_extra_whitespaces", bool, False):
        raise keys.refusal("remove_extra_whitespaces", _OTHER_TOKENIZER)
    ids = {token: number for number, token in enumerate(tokens)}
    if keys.raw("model") == "gemma4":
        merges, adds_space = _listed_merges(keys, ids), False
    else:
        pieces = zip(tokens, kinds, _for_each_token(keys, "scores", float, 0.0), strict=False)
        merged = _Kind.NORMAL, _Kind.USER_DEFINED
        merges = merges_by_score({x: score for x, kind, score in pieces if kind in merged})
        adds_space = keys.get("add_space_prefix", bool, True)
    model = tokenizers.models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    prefix = [normalizers.Prepend(SPACE)] if adds_space else []
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    backend.decoder = piece_decoder(adds_space)
    return backend


def _added_tokens(
    tokens: list[str], kinds: list[int], specials: set[str], strips: bool
) -> list[AddedToken]:
    added = []
    for token, kind in zip(tokens, kinds, strict=False):
        is_special = kind in (_Kind.UNKNOWN, _Kind.CONTROL) or token in specials
        if token and (is_special or kind == _Kind.USER_DEFINED):
            rstrip = strips and token not in NOT_STRIPPING
            added.append(AddedToken(token, normalized=False, special=is_special, rstrip=rstrip))
    return added


def _templates(header: Header) -> dict[str, Any]:
    keys = header.keys("tokenizer.chat_template")
    found = {"default": keys.get("", str, None)}
    found |= {key[1:]: keys.get(key, str) for key in [*keys.unasked()] if key.startswith(".")}
    listed = [{"name": name, "template": text} for name, text in sorted(found.items()) if text]
    if not listed:
        return {}
    return {"chat_template": listed if len(found) > 1 else found["default"]}
