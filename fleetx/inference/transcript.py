"""The text of a sequence as it grows. Each token is decoded once, next to the one before it."""

import codecs
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace

from fleetx.data.tokenizers.base import Tokenizer

_HALF_CHARACTER = "\ufffd"


@dataclass(frozen=True)
class Transcript:
    """The text leaves out `ends`, `hidden`, a `lead` at its start, and all from a stop on."""

    tokenizer: Tokenizer
    ends: list[int]
    stops: Sequence[str] = ()
    lead: str = ""  # while the text may yet start with it
    hidden: Container[int] = ()
    previous: Sequence[int] = ()  # the latest token, if there is one; at first the prompt's
    markup: Mapping[str, str] = field(default_factory=dict)  # with what the text has in its place

    text: str = ""  # what no further token can take back
    held: str = ""  # follows `text`, and may turn out to be the lead or a stop
    begun: str = ""  # follows `held`, and may turn out to be markup
    unfinished: bytes = b""  # follows `begun`, and may become a character
    token_start: int = 0  # where the latest token begins, or would but for a stop
    is_stopped: bool = False

    def extended(self, token: int, is_last: bool = False) -> "Transcript":
        is_end = token in self.ends
        is_shown = not is_end and token not in self.hidden
        is_last, own = is_last or is_end, self._bytes_of(token) if is_shown else b""
        data = self.unfinished + own
        new, used = codecs.utf_8_decode(data, "replace", is_last)
        new, begun = self._without_markup(self.begun + new, is_last) if self.markup else (new, "")
        tail, lead = self.held + new, self.lead
        may_be_lead = len(tail) < len(lead) and lead.startswith(tail) and not is_last
        if not may_be_lead:
            tail, lead = tail.removeprefix(lead), ""
        stops = [] if may_be_lead else [tail.index(stop) for stop in self.stops if stop in tail]
        if stops or is_last:
            settled = min(stops, default=len(tail))
        else:
            settled = 0 if may_be_lead else start_of_any(self.stops, tail)
        breaks_off = bool(self.unfinished) and not b"\x80" <= own < b"\xc0"  # which leaves a U+FFFD
        return replace(
            self,
            lead=lead,
            previous=[token] if is_shown else self.previous,
            text=self.text + tail[:settled],
            held=tail[settled:],
            begun=begun,
            unfinished=data[used:],
            token_start=len(self.text) + (0 if self.lead else len(self.held)) + breaks_off,
            is_stopped=is_end or bool(stops),
        )

    def _bytes_of(self, token: int) -> bytes:
        """Some tokenizers drop a space at the start of a text, or put one between tokens."""
        before = self.tokenizer.decode([*self.previous])
        both = self.tokenizer.decode([*self.previous, token])
        if _HALF_CHARACTER in before + both:
            return self.tokenizer.bytes_of(token)
        return both[len(before) :].encode()

    def _without_markup(self, text: str, is_last: bool) -> tuple[str, str]:
        """What is certain, and what may yet become markup."""
        for markup, shown in self.markup.items():
            text = text.replace(markup, shown)
        start = start_of_any(self.markup, text)
        if is_last and not any(x in text[start:] for x in self.tokenizer.special_tokens()):
            return text, ""
        return text[:start], text[start:]


def skipped_tokens(tokenizer: Tokenizer, needed: Collection[str]) -> set[int]:
    """The special ones, except those without which these texts could never be found."""
    special = tokenizer.special_tokens().items()
    return {token for name, token in special if not any(name in text for text in needed)}


def start_of_any(texts: Collection[str], tail: str) -> int:
    """The first place from which more could complete one of these texts, or else the end."""
    places = range(max(0, len(tail) - max(map(len, texts), default=0)), len(tail))
    found = (at for at in places if any(text.startswith(tail[at:]) for text in texts))
    return next(found, len(tail))
