"""Adds a user's tokens to a tokenizer, and tells which of its old pieces they replace."""

import json
from collections.abc import Sequence

import tokenizers

from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.data.tokenizers.library import ByteTokenizer, LibraryTokenizer, decode_as_written

_SHOWN = 8


def with_added_tokens(given: Tokenizer, tokens: Sequence[str]) -> tuple[Tokenizer, list[str]]:
    """Also returns those that are new. They get the next ids, in their order."""
    if not tokens:
        return given, []
    old = given.as_library() if isinstance(given, ByteTokenizer) else given
    if not isinstance(old, LibraryTokenizer):
        raise InputError(f"the tokenizer {given.name} cannot take further tokens")
    pieces = (ids.tolist() for ids in old.encode([*tokens]))
    new = [x for x, ids in zip(tokens, pieces, strict=True) if not _has_token(old, x, ids)]
    if not new:
        return given, []
    backend = tokenizers.Tokenizer.from_str(old.backend.to_str())
    # Matched in the text as it is written, which is all that llama.cpp can do.
    backend.add_tokens([tokenizers.AddedToken(x, normalized=False) for x in new])
    decode_as_written(backend, new)
    grown = old.with_backend(backend)
    found = zip(new, grown.encode(new), strict=True)
    for number, (token, ids) in enumerate(found, old.vocab_size):
        if ids.tolist() != [number] or grown.decode([number]).strip() != token.strip():
            raise InputError(
                f"the tokenizer {old.name} cannot hold {token!r} as a token; remove it"
            )
    _warn_of_spaces(old, grown, new[0])
    return grown, new


def old_pieces(grown: Tokenizer, new: Sequence[str]) -> dict[int, list[int]]:
    """For each new token's id, the ids of its text before the tokenizer had any of them."""
    assert isinstance(grown, LibraryTokenizer)
    ids, definition = [*map(grown.backend.token_to_id, new)], grown.definition()
    definition["added_tokens"] = [x for x in definition["added_tokens"] if x["id"] < ids[0]]
    old = grown.with_backend(tokenizers.Tokenizer.from_str(json.dumps(definition)))
    return dict(zip(ids, (pieces.tolist() for pieces in old.encode([*new])), strict=True))


def listed(tokens: Sequence[str]) -> str:
    more = f" and {len(tokens) - _SHOWN:,} more" if len(tokens) > _SHOWN else ""
    return ", ".join(map(repr, tokens[:_SHOWN])) + more


def _has_token(tokenizer: LibraryTokenizer, token: str, pieces: list[int]) -> bool:
    if not pieces:
        raise InputError(f"the tokenizer {tokenizer.name} drops {token!r} from a text; remove it")
    # SentencePiece puts a space before a text.
    if len(pieces) == 1 and tokenizer.bytes_of(pieces[0]) in (token.encode(), f" {token}".encode()):
        return True
    if (known := tokenizer.backend.token_to_id(token)) is None:
        return False
    if pieces != [known] and (text := tokenizer.decode([known])) != token:
        raise InputError(
            f"{token!r} is how the tokenizer {tokenizer.name} spells its token for {text!r}; list "
            "each token as it stands in a text"
        )
    return True


def _warn_of_spaces(old: Tokenizer, grown: Tokenizer, token: str) -> None:
    before, after = (x.decode(x.encode([f"a{token}a"])[0].tolist()) for x in (old, grown))
    if after.endswith(" a") and not before.endswith(" a"):
        log.warning(
            f"the tokenizer {old.name} puts a space after each added token, so the model learns "
            f"{after!r} for {before!r}"
        )
