"""Text or a chat in, text out."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.common.hashing import key_of
from fleetx.config.schema import GenerationConfig
from fleetx.data.readers.chats import Chat, Row, listed_chat
from fleetx.data.readers.fields import whole_characters
from fleetx.data.tokenizers.chat_template import ChatTemplate
from fleetx.inference.batching import Batcher, Decoder
from fleetx.inference.beam_search import BeamSearch
from fleetx.inference.sampling import Sampling
from fleetx.inference.search import Search
from fleetx.inference.transcript import Transcript

# A text, a chat's messages, or a mapping with `messages` and `tools`.
Prompt: TypeAlias = str | Sequence[Mapping[str, Any]] | Mapping[str, Any]
# Is told the prompt and the text so far of the sequence that comes next. That text only grows.
OnText = Callable[[str, str], None]

ANSWER_TOKENS = 1024  # of a chat, unless max_dec_len is set


@dataclass(frozen=True)
class Completion:
    prompt: str  # a chat's is what its template made of it
    text: str  # what follows the prompt
    token_ids: list[int]  # the new ones, with the end token if one stopped them
    score: float  # their summed log-probability / count ** length_penalty


class EncodedPrompt(NamedTuple):
    text: str
    ids: list[int]
    is_chat: bool = False

    @classmethod
    def of(cls, prompt: Prompt, template: ChatTemplate, where: str) -> "EncodedPrompt":
        tokenizer = template.tokenizer
        if isinstance(prompt, str):
            (ids,) = map(tokenizer.with_prefix, tokenizer.encode([whole_characters(prompt, where)]))
            return cls(prompt, ids.tolist() or [tokenizer.start_of_text])
        text = template.render_whole(as_chat(prompt, where), add_generation_prompt=True)
        ids = template.encode([text])[0]
        return cls(text + template.lead, ids.tolist() or [tokenizer.start_of_text], True)

    def wanted_tokens(self, config: GenerationConfig) -> int:
        has_default = self.is_chat and "max_dec_len" not in config.model_fields_set
        return ANSWER_TOKENS if has_default else config.max_dec_len

    def transcript(self, template: ChatTemplate, config: GenerationConfig) -> Transcript:
        tokenizer = template.tokenizer
        if not self.is_chat:
            return Transcript(tokenizer, self.ids, tokenizer.end_ids, config.stop)
        ends = [*template.end_tokens.values()]
        return Transcript(tokenizer, self.ids, ends, config.stop, template.lead)


def as_prompts(given: Any) -> list[Prompt]:
    """One prompt, even a list of messages, becomes a list of one."""
    listed: list[Any] = [given] if isinstance(given, str | Mapping) else list(given)
    is_chat = any(isinstance(item, Mapping) and "role" in item for item in listed)
    return [listed] if is_chat else listed


def as_chat(prompt: Prompt, where: str) -> Chat:
    record = dict(prompt) if isinstance(prompt, Mapping) else {"messages": prompt}
    if not (chat := listed_chat(Row(where, record))) or not chat.messages:
        raise InputError(f"{where} has no messages")
    return chat


class Completer:
    """Making one checks all prompts."""

    def __init__(
        self,
        prompts: Sequence[Prompt],
        template: ChatTemplate,
        positions: int,
        config: GenerationConfig,
        seed: int,
    ) -> None:
        self._template, self._positions, self._config = template, positions, config
        self._prompts = [
            EncodedPrompt.of(prompt, template, f"prompt {number}")
            for number, prompt in enumerate(prompts, 1)
        ]
        for number, (text, ids, _) in enumerate(self._prompts, 1):
            if len(ids) >= positions:
                raise InputError(
                    f"prompt {number} ({text[:24]!r}...) has {len(ids):,} tokens, "
                    f"but the model's {positions:,} positions must hold it and a new token"
                )
        limited = (x for x in self._prompts if x.wanted_tokens(config) == config.max_dec_len)
        if cut := sum(len(prompt.ids) + config.max_dec_len > positions for prompt in limited):
            log.warning(
                f"{cut} of {len(prompts)} prompts reach the model's {positions:,} positions before "
                f"max_dec_len {config.max_dec_len}, and stop there"
            )
        seen: Counter[str] = Counter()
        self._keys = []
        for text, *_ in self._prompts:  # it continues as it does alone, and anew when it repeats
            self._keys.append(key_of(seed, "sampling", text, seen[text]))
            seen[text] += 1

    def complete(
        self, decoder: Decoder, numbers: range, on_text: OnText | None = None
    ) -> Iterator[Completion]:
        """Continues the prompts of these numbers, and yields the results in their order."""
        size, coming = self._config.batch_size, iter(numbers)
        batcher, begun = Batcher(decoder, size), deque[Search]()
        for number in numbers:
            prompt, shown = self._prompts[number].text, ""
            while not begun or begun[0].live:
                added = [self._search(n) for n in islice(coming, size - len(batcher.waiting))]
                begun += added
                batcher.waiting += added
                batcher.step()
                if on_text and isinstance(first := begun[0], Sampling):
                    # With byte fallback, half a character also hides the ones before it.
                    text = first.transcript.settled(first.results()[0].tokens)
                    on_text(prompt, shown := max(shown, text, key=len))
            search = begun.popleft()
            for result in search.results():
                text = search.transcript.text(result.tokens)
                yield Completion(prompt, text, result.tokens, search.score(result))

    def _search(self, number: int) -> Search:
        prompt, config = self._prompts[number], self._config
        limit = min(prompt.wanted_tokens(config), self._positions - len(prompt.ids))
        common = prompt.ids, limit, prompt.transcript(self._template, config), config
        if config.decode_strategy == "beam_search":
            return BeamSearch(*common)
        return Sampling(*common, self._keys[number])
