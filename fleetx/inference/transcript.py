"""The text of a sequence as it grows."""

from collections.abc import Sequence

from fleetx.data.tokenizers.base import Tokenizer

_HALF_CHARACTER = "\ufffd"


class Transcript:
    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: list[int],
        ends: Sequence[int],
        stops: Sequence[str] = (),
        lead: str = "",
    ) -> None:
        """The text leaves out the tokens `ends`, a `lead` at its start, and all from a stop on."""
        self.tokenizer, self.ends, self.stops, self._lead = tokenizer, list(ends), stops, lead
        # Some tokenizers drop a space at the start, so a few whole characters go before the text.
        tails = (prompt[-count:] for count in range(1, 9))
        is_whole = (x for x in tails if not tokenizer.decode(x).startswith(_HALF_CHARACTER))
        self._context = next(is_whole, prompt)
        self._skipped = len(tokenizer.decode(self._context))

    def text(self, tokens: list[int]) -> str:
        text = self.uncut(tokens)
        return text[: min((text.index(stop) for stop in self.stops if stop in text), default=None)]

    def is_stopped(self, tokens: list[int]) -> bool:
        if tokens[-1] in self.ends or not self.stops:
            return tokens[-1] in self.ends
        text = self.uncut(tokens)
        return any(stop in text for stop in self.stops)

    def settled(self, tokens: list[int]) -> str:
        """What no further token can take back: without half a character, or a stop's beginning."""
        text = self.text(tokens).rstrip(_HALF_CHARACTER)
        first = max(0, len(text) - max(map(len, self.stops), default=0))
        places = range(first, len(text))
        return text[: next((i for i in places if self._may_stop(text[i:])), None)]

    def _may_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self.stops)

    def uncut(self, tokens: list[int]) -> str:
        shown = [token for token in tokens if token not in self.ends]
        return self.tokenizer.decode(self._context + shown)[self._skipped :].removeprefix(
            self._lead
        )
