"""Text in, text out."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.common.hashing import key_of
from fleetx.config.schema import GenerationConfig
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.inference.beam_search import BeamSearch
from fleetx.inference.sampling import Sampling
from fleetx.inference.search import Decoder, Search, decode

# Is told the prompt and the text so far of the sequence that comes next. That text only grows.
OnText = Callable[[str, str], None]


@dataclass(frozen=True)
class Completion:
    prompt: str
    text: str  # what follows the prompt
    token_ids: list[int]  # the new ones, with the end token if one stopped them
    score: float  # their summed log-probability / count ** length_penalty


class Completer:
    """Making one checks all prompts."""

    def __init__(
        self,
        prompts: Sequence[str],
        tokenizer: Tokenizer,
        positions: int,
        config: GenerationConfig,
        seed: int,
    ) -> None:
        self.prompts, self._tokenizer, self._config = prompts, tokenizer, config
        encoded = map(tokenizer.with_prefix, tokenizer.encode([*prompts]))
        self._ids = [ids.tolist() or [tokenizer.start_of_text] for ids in encoded]
        self._limits = [min(config.max_dec_len, positions - len(ids)) for ids in self._ids]
        for number, (ids, limit) in enumerate(zip(self._ids, self._limits, strict=True)):
            if limit < 1:
                raise InputError(
                    f"prompt {number + 1} ({prompts[number][:24]!r}...) has {len(ids):,} tokens, "
                    f"but the model's {positions:,} positions must hold it and a new token"
                )
        if cut := sum(limit < config.max_dec_len for limit in self._limits):
            log.warning(
                f"{cut} of {len(prompts)} prompts reach the model's {positions:,} positions before "
                f"max_dec_len {config.max_dec_len}, and stop there"
            )
        seen: Counter[str] = Counter()
        self._keys = []
        for prompt in prompts:  # a prompt continues as it does alone, and anew when it repeats
            self._keys.append(key_of(seed, "sampling", prompt, seen[prompt]))
            seen[prompt] += 1

    def complete(
        self, decoder: Decoder, numbers: range, on_text: OnText | None
    ) -> list[Completion]:
        """Continues the prompts of these numbers, as one batch."""
        searches, shown = [self._search(number) for number in numbers], ""

        def show() -> None:
            nonlocal shown
            if on_text and isinstance(first := searches[0], Sampling):
                text = continuation(self._tokenizer, first.prompt, first.results()[0].tokens)
                # Half a character may yet be whole. With byte fallback it also hides those before.
                shown = max(shown, text.rstrip("\ufffd"), key=len)
                on_text(self.prompts[numbers[0]], shown)

        if searches:
            decode(decoder, searches, show)
        return [
            Completion(
                self.prompts[number],
                continuation(self._tokenizer, search.prompt, result.tokens),
                result.tokens,
                search.score(result),
            )
            for number, search in zip(numbers, searches, strict=True)
            for result in search.results()
        ]

    def _search(self, number: int) -> Search:
        common = self._ids[number], self._limits[number], self._tokenizer.end_ids, self._config
        if self._config.decode_strategy == "beam_search":
            return BeamSearch(*common)
        return Sampling(*common, self._keys[number])


def continuation(tokenizer: Tokenizer, prompt: list[int], tokens: list[int]) -> str:
    """Decoded after the prompt, since some tokenizers drop a space at the start."""
    ends = tokenizer.end_ids
    shown = [token for token in tokens if token not in ends]
    return tokenizer.decode(prompt + shown)[len(tokenizer.decode(prompt)) :]
