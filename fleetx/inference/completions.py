"""Text or a chat in, text out."""

import json
import sys
from collections import Counter, deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fleetx.common.console import log
from fleetx.common.errors import InputError, counted
from fleetx.common.hashing import key_of
from fleetx.config.data_section import DatasetConfig
from fleetx.config.generation_section import GenerationConfig
from fleetx.data.readers.chats import Chat, Row, listed_chat
from fleetx.data.readers.fields import whole_characters
from fleetx.data.readers.prompts import split_answer
from fleetx.data.tokenizers.base import Ids
from fleetx.data.tokenizers.chat_renderer import MARK
from fleetx.data.tokenizers.chat_template import ChatTemplate, left_out
from fleetx.inference.batching import Batcher, Decoder
from fleetx.inference.chat.conventions import Conventions
from fleetx.inference.chat.grammar import Demands, answer_grammar
from fleetx.inference.chat.parser import Answer, Stage
from fleetx.inference.grammar import Grammar
from fleetx.inference.search import BeamSearch, FinishReason, Hypothesis, Sampling, Search
from fleetx.inference.transcript import Transcript

# A text, a chat's messages, or a row in any form that finetuning takes.
Prompt: TypeAlias = str | Sequence[Mapping[str, Any]] | Mapping[str, Any]
# Is told the prompt and the text so far of the sequence that comes next. That text only grows.
OnText = Callable[[str, str], None]

ANSWER_TOKENS = 1024  # for a chat or a JSON schema, unless max_dec_len is set
_PIECE = 1 << 16  # characters
_TOKENS_OF_A_CUT = 64  # ample for the word or special token that it may divide


@dataclass(frozen=True)
class Completion:
    prompt: str  # a chat's is what its template made of it
    text: str  # what follows the prompt
    token_ids: list[int]  # the new ones, with the end token if one stopped them
    score: float  # their summed log-probability / count ** length_penalty
    finish_reason: FinishReason  # `stop` at an end token or a stop text, else `length`
    reference: str | None = None  # the answer that the prompt's row had
    reasoning: str = ""  # with a JSON schema it is no part of `text`, so that this is JSON


@dataclass(frozen=True, kw_only=True)
class Rollout(Completion):
    """A sample to learn from. Its numbers are those of softmax(logits / temperature), before all
    cuts and penalties. For greedy decoding, that temperature is 1."""

    log_probs: tuple[float, ...]  # of each new token
    entropies: tuple[float, ...]  # of the distribution at each new token, in nats
    plain_text: str  # all new tokens but the special ones, as TRL decodes them; or the JSON


class TooLongError(InputError):
    def __init__(self, where: str, tokens: str, positions: int) -> None:
        super().__init__(
            f"{where} has {tokens} tokens, too many for the model's {positions:,} positions"
        )
        self.tokens = tokens


class EncodedPrompt(NamedTuple):
    text: str
    ids: list[int]
    is_chat: bool = False
    reference: str | None = None
    continues: bool = False  # a chat's final message, which is the assistant's

    @classmethod
    def of(
        cls,
        prompt: Prompt | Chat,
        template: ChatTemplate,
        where: str,
        positions: int = sys.maxsize,
        continues: bool = False,
    ) -> "EncodedPrompt":
        """Raises TooLongError unless the positions hold it and a new token."""
        tokenizer = template.tokenizer
        if isinstance(prompt, str):
            text, lead = whole_characters(prompt, where), ""
            ids = tokenizer.with_prefix(encode_within(positions, text, tokenizer.encode, where))
        else:
            chat = prompt if isinstance(prompt, Chat) else as_chat(prompt, where)
            text = left_open(chat, template) if continues else template.render_whole(chat, True)
            lead = "" if continues else template.lead
            ids = encode_within(positions, text, template.encode, where)
        is_chat, listed = not isinstance(prompt, str), ids.tolist() or [tokenizer.start_of_text]
        return cls(text + lead, listed, is_chat, continues=continues).within(positions, where)

    def within(self, positions: int, where: str) -> "EncodedPrompt":
        if len(self.ids) >= positions:
            raise TooLongError(where, f"{len(self.ids):,}", positions)
        return self

    def wanted_tokens(self, config: GenerationConfig) -> int:
        has_default = "max_dec_len" not in config.model_fields_set
        is_answer = self.is_chat or config.json_schema
        return ANSWER_TOKENS if has_default and is_answer else config.max_dec_len


def left_open(chat: Chat, template: ChatTemplate) -> str:
    """Up to the end of the final message's content, for the model to go on from."""
    *earlier, last = chat.messages
    if last["role"] != "assistant" or last.get("tool_calls"):
        raise InputError(
            f"{chat.where}: only a final message of the assistant's, without tool calls, can be "
            "continued"
        )
    marked = chat.with_messages([*earlier, last | {"content": (last["content"] or "") + MARK}])
    text, mark, _ = template.render_whole(marked).rpartition(MARK)
    if not mark:
        raise left_out(chat, "the final message")
    return text


def encode_within(
    positions: int, text: str, encode: Callable[[list[str]], list[Ids]], where: str
) -> Ids:
    """Refuses a text that is clearly too long, and stops reading it as soon as that is known.

    A tokenizer takes hundreds of bytes for each token, so a long text is first counted in pieces.
    """
    least = 0
    for start in range(0, len(text), _PIECE) if len(text) > _PIECE else ():
        least += len(encode([text[start : start + _PIECE]])[0]) - _TOKENS_OF_A_CUT
        if least > max(0, positions):
            raise TooLongError(where, f"over {least:,}", positions)
    return encode([text])[0]


def sampling_keys(prompts: Iterable[EncodedPrompt], seed: int) -> Iterator[int]:
    """So that a prompt continues as it does alone, and anew when it repeats."""
    seen: Counter[str] = Counter()
    for prompt in prompts:
        yield key_of(seed, "sampling", prompt.text, seen[prompt.text])
        seen[prompt.text] += 1


def as_prompts(given: Any) -> list[Prompt]:
    """One prompt, even a list of messages, becomes a list of one."""
    listed: list[Any] = [given] if isinstance(given, str | Mapping) else list(given)
    names = (item.keys() for item in listed if isinstance(item, Mapping))
    is_chat = any("role" in own or {"from", "value"} <= own for own in names)
    return [listed] if is_chat else listed


def as_chat(prompt: Prompt, where: str) -> Chat:
    record = dict(prompt) if isinstance(prompt, Mapping) else {"messages": prompt}
    if not (chat := listed_chat(Row(where, record))) or not chat.messages:
        raise InputError(f"{where} has no messages")
    return chat


class Completer:
    """Turns prompts into searches, and those into completions."""

    def __init__(
        self,
        prompts: Sequence[EncodedPrompt],
        keys: Iterable[int],  # of each prompt's draws
        template: ChatTemplate,
        positions: int,
        config: GenerationConfig,
        grammar: Grammar | None = None,  # in place of the JSON schema
        fills_context: bool = False,  # then a chat has no limit, unless max_dec_len is set
    ) -> None:
        self._prompts, self._keys = prompts, list(keys)
        self._template, self._positions, self._config = template, positions, config
        self._fills_context = fills_context and "max_dec_len" not in config.model_fields_set
        tokenizer = template.tokenizer
        if (token := max(config.logit_bias, default=0)) >= tokenizer.vocab_size:
            raise InputError(
                f"logit_bias names the token {token}, but the vocabulary has only "
                f"{tokenizer.vocab_size:,}"
            )
        if (grammar or config.json_schema) and any(prompt.continues for prompt in prompts):
            raise InputError("a message that is continued cannot follow a schema or a grammar")
        schema = None if grammar else config.json_schema
        # Only a chat with a schema has one, since the schema holds after its reasoning.
        self._stages = [self._stage_after(x) if schema and x.is_chat else None for x in prompts]
        self._grammars = {
            stage: self._json_grammar(schema, stage) if schema else grammar
            for stage in {*self._stages} or {None}
        }

    @classmethod
    def of(
        cls,
        prompts: Sequence[Prompt],
        template: ChatTemplate,
        positions: int,
        config: GenerationConfig,
        seed: int,
        dataset: DatasetConfig | None = None,
        continues: bool = False,
    ) -> "Completer":
        """Checks all prompts. `dataset` names the fields of rows.

        A chat's final answer is cut off, unless the model `continues` it.
        """
        encoded, dataset = [], dataset or DatasetConfig()
        for number, given in enumerate(prompts, 1):
            where = f"prompt {number}"
            prompt, reference = (given, None) if continues else split_answer(given, where, dataset)
            found = EncodedPrompt.of(prompt, template, where, positions, continues)
            encoded.append(found._replace(reference=reference))
        return cls(encoded, sampling_keys(encoded, seed), template, positions, config)

    def complete(
        self, decoder: Decoder, numbers: range, on_text: OnText | None = None
    ) -> Iterator[Completion]:
        """Continues the prompts of these numbers, and yields the results in their order."""
        return (completion for completion, _ in self._results(decoder, numbers, on_text))

    def rollouts(self, decoder: Decoder, numbers: range) -> Iterator[Rollout]:
        """The same, with what reinforcement learning needs. A beam search cannot give that."""
        if self._config.decode_strategy == "beam_search":
            raise InputError("rollouts are sampled, but Generation.decode_strategy is beam_search")
        tokenizer = self._template.tokenizer
        special = set(tokenizer.special_tokens().values())
        for completion, result in self._results(decoder, numbers):
            plain = tokenizer.decode([x for x in result.tokens if x not in special])
            yield Rollout(
                **vars(completion),
                log_probs=tuple(drawn.tempered for drawn in result.drawn),
                entropies=tuple(drawn.entropy for drawn in result.drawn),
                plain_text=completion.text if self._config.json_schema else plain,
            )

    def _results(
        self, decoder: Decoder, numbers: range, on_text: OnText | None = None
    ) -> Iterator[tuple[Completion, Hypothesis]]:
        size, coming = self._config.batch_size, iter(numbers)
        batcher, begun, cut, incomplete = Batcher(decoder, size), deque[Search](), 0, 0
        for number in numbers:
            prompt = self._prompts[number]
            while not begun or begun[0].live:
                added = [self.search(n) for n in islice(coming, size - len(batcher.waiting))]
                begun += added
                batcher.waiting += added
                batcher.step()
                if on_text and isinstance(first := begun[0], Sampling):
                    on_text(prompt.text, self._answer(number, first.results()[0]).content)
            search = begun.popleft()
            for result in search.results():
                reason = result.finish_reason
                assert reason
                cut += reason == "length" and search.limit < prompt.wanted_tokens(self._config)
                incomplete += reason == "length" and bool(self._config.json_schema)
                answer, score = self._answer(number, result), search.score(result)
                said = answer.content, result.tokens, score, reason
                yield Completion(prompt.text, *said, prompt.reference, answer.reasoning), result
        if incomplete:
            log.warning(
                f"{counted(incomplete, 'answer')} broke off before the JSON was complete, at "
                "max_dec_len or a stop text"
            )
        if cut:
            log.warning(
                f"{counted(cut, 'sequence')} ended early, at the last of the model's "
                f"{self._positions:,} positions"
            )

    def search(self, number: int, hidden: Container[int] = ()) -> Search:
        """The text leaves out the `hidden` tokens."""

        def name_the_prompt(error: Exception) -> None:
            raise InputError(f"prompt {number + 1}: {error}")

        prompt, config, template = self._prompts[number], self._config, self._template
        is_open_ended, limit = (
            self._fills_context and prompt.is_chat,
            self._positions - len(prompt.ids),
        )
        limit = limit if is_open_ended else min(limit, prompt.wanted_tokens(config))
        ends = template.end_tokens.values() if prompt.is_chat else template.tokenizer.end_ids
        lead, markup = (template.lead, template.markup) if prompt.is_chat else ("", {})
        lead = "" if prompt.continues else lead
        transcript = Transcript(
            template.tokenizer, [*ends], config.stop, lead, hidden, prompt.ids[-1:], markup
        )
        kind = BeamSearch if config.decode_strategy == "beam_search" else Sampling
        ids = np.array(prompt.ids, np.int32)
        rules = ids, limit, transcript, config, self._keys[number], name_the_prompt
        grammar = self._grammars[self._stages[number]]
        return kind(*rules, grammar=grammar, is_open_ended=is_open_ended)

    @cached_property
    def _conventions(self) -> Conventions:
        return Conventions(self._template)

    def _stage_after(self, prompt: EncodedPrompt) -> Stage:
        """By its tokens, since the prompts of a run have no text."""
        return self._conventions.stage_after(self._template.tokenizer.decode(prompt.ids))

    def _json_grammar(self, schema: str, stage: Stage | None) -> Grammar:
        if stage:
            return answer_grammar(self._conventions, stage, Demands(json.loads(schema)))
        return Grammar.of_schema(schema, self._template.tokenizer)

    def _answer(self, number: int, hypothesis: Hypothesis) -> Answer:
        if not (stage := self._stages[number]):
            return Answer(content=hypothesis.text)
        is_last = bool(hypothesis.finish_reason)
        return self._conventions.parser(stage, {}).add(hypothesis.text, is_last)
