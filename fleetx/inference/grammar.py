"""Constrained decoding: llguidance says which tokens may follow a sequence."""

import re
import string
from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property, lru_cache
from typing import Any
from weakref import WeakKeyDictionary, WeakMethod

import llguidance
import numpy as np

from fleetx.common.errors import InputError
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.inference.draws import Logits
from fleetx.inference.schemas import json_rule

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_PROBE = '{"An answer": [-1.5, true, "it\'s \\"two\\" , words ."]}'
# For each byte of a mask, what it adds to the logits of its eight tokens.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], 1, bitorder="little")
_BIASES = np.where(_BITS, 0, -np.inf).astype(np.float32)
_KEPT_GRAMMARS = 8  # of each tokenizer, since an application sends the same few again and again
_compilers: "WeakKeyDictionary[Tokenizer, Callable[[str, str], Guide]]" = WeakKeyDictionary()


class Grammar:
    """The answers that are allowed. An end token follows them, and is no part of the grammar."""

    def __init__(self, lark: str, tokenizer: Tokenizer, name: str = "the grammar") -> None:
        """`lark` is in llguidance's syntax. Raises InputError if it cannot be enforced."""
        if tokenizer not in _compilers:
            _compilers[tokenizer] = _compiler(tokenizer)
        self._start = _compilers[tokenizer](lark, name)

    @classmethod
    def of_schema(cls, schema: Any, tokenizer: Tokenizer) -> "Grammar":
        return cls(f"start: {json_rule(schema)}", tokenizer, "the JSON schema")

    def guide(self) -> "Guide":
        return self._start.branch()


class Guide:
    """One sequence's place in a grammar.

    Every rank finds each mask at once, whether it draws or not, so that all fail together.
    """

    def __init__(self, matcher: llguidance.LLMatcher, name: str) -> None:
        self._matcher, self._name = matcher, name
        self._find_mask()

    def branch(self) -> "Guide":
        other = copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def take(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._find_mask()

    def restrict(self, values: Logits, ends: Sequence[int]) -> None:
        """Sets what may not come next to minus infinity."""
        at_ends = values[ends]
        values += _BIASES.take(self._mask, 0).ravel()[: len(values)]
        values[ends] = at_ends if self.may_end else -np.inf

    def _find_mask(self) -> None:
        self._mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise InputError(f"{self._name} cannot be enforced: {_cause(self._matcher)}")
        self.may_end = self._matcher.is_accepting()


def _compiler(tokenizer: Tokenizer) -> Callable[[str, str], Guide]:
    vocabulary = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Vocabulary(tokenizer)))

    @lru_cache(_KEPT_GRAMMARS)
    def start_of(lark: str, name: str) -> Guide:
        return Guide(llguidance.LLMatcher(vocabulary, lark, log_level=0, limits=_LIMITS), name)

    return start_of


def _cause(matcher: llguidance.LLMatcher) -> str:
    """Without the excerpt of the grammar, which the user did not write."""
    said = re.split(r"\n\s*\d+ \||\n<", matcher.get_error())[0]
    said = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", said)
    if said == "NoExtensionBias":
        return "no token of this tokenizer can continue the answer"
    if said.startswith("oneOf constraints"):
        return "the choices of a oneOf may overlap; use anyOf"
    return " ".join(said.split())[:400]


class _Vocabulary:
    """A tokenizer as llguidance takes it. It holds the tokenizer weakly, or none would be freed."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._encode, self.eos_token_id = WeakMethod(tokenizer.encode), tokenizer.end_of_text
        self.tokens = [tokenizer.bytes_of(token) for token in range(tokenizer.vocab_size)]
        self.special_token_ids = sorted({*tokenizer.special_tokens().values(), *tokenizer.end_ids})
        self._special = set(self.special_token_ids)
        refusal = f"the tokenizer {tokenizer.name} cannot follow a schema or a grammar"
        letters = string.ascii_letters + string.digits + ' "\\{}[]:,.-'
        if missing := [x for x in letters if x.encode() not in self._ids]:
            raise InputError(f"{refusal}, since it has no token for {missing[0]!r}")
        if tokenizer.decode(self._longest_matches(_PROBE.encode())) != _PROBE:
            raise InputError(f"{refusal}, since it does not decode tokens by joining them")

    def __call__(self, text: bytes) -> list[int]:
        """A text that the grammar forces gets the tokens that the model is used to, if they fit."""
        encode = self._encode()
        assert encode
        ids = encode([text.decode()])[0].tolist()
        is_exact = b"".join(self.tokens[x] for x in ids) == text and self._special.isdisjoint(ids)
        return ids if is_exact else self._longest_matches(text)

    def _longest_matches(self, text: bytes) -> list[int]:
        """It ends early at a byte that has no token."""
        ids, start = [], 0
        while found := [n for n in range(1, 17) if text[start : start + n] in self._ids]:
            ids.append(self._ids[piece := text[start : start + found[-1]]])
            start += len(piece)
        return ids

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        """Of two tokens for one byte, SentencePiece's fallback comes first and so gives way."""
        return {x: n for n, x in enumerate(self.tokens) if x and n not in self._special}
