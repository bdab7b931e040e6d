"""From a request's body to the searches that answer it, and to its reply."""

import secrets
from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import partial

from fleetx.config.generation_section import GenerationConfig
from fleetx.config.resolve import with_options
from fleetx.inference.chat.turn import ToolUse, Turn
from fleetx.inference.completions import (
    Completer,
    EncodedPrompt,
    TooLongError,
    as_chat,
    sampling_keys,
)
from fleetx.inference.grammar import Grammar
from fleetx.inference.language_model import LanguageModel
from fleetx.inference.search import Search
from fleetx.inference.server.protocol import (
    MOST_SEQUENCES,
    ApiError,
    ChatParameters,
    CompletionParameters,
    Json,
    Parameters,
    parsed,
)
from fleetx.inference.server.replies import ChatReply, CompletionReply, Reply
from fleetx.inference.transcript import skipped_tokens


@dataclass(frozen=True)
class Plan:
    given: Parameters
    config: GenerationConfig
    prompts: list[EncodedPrompt]
    reply: Callable[[list[Search]], Reply]
    compile: Callable[[], Grammar] | None  # which may take long
    hidden: Container[int] = ()  # tokens that the text leaves out


class Planner:
    def __init__(self, model: LanguageModel) -> None:
        self._engine, self._conventions = model.engine, model.conventions
        self._defaults = model.config.generation.replace(decode_strategy="sampling")
        if model.config.generation.decode_strategy == "greedy_search":  # it refuses an n above 1
            self._defaults = self._defaults.replace(temperature=0.0)

    def plan(self, kind: type[Parameters], body: bytes) -> Plan:
        given = parsed(kind, body)
        config = with_options(self._defaults, given.options)
        if given.max_tokens is not None:  # not as an option, since it may lie below min_dec_len
            config = config.replace(max_dec_len=given.max_tokens)
        wanted = 1 if given.max_tokens is None else given.max_tokens
        positions = self._engine.positions - wanted + 1  # with one new token
        try:
            if isinstance(given, ChatParameters):
                return self._chat(given, config, positions)
            return self._completion(given, config, positions)
        except TooLongError as error:
            raise ApiError(
                400,
                f"the model has {self._engine.positions:,} positions, but the prompt has "
                f"{error.tokens} tokens, and {wanted:,} more are wanted",
                "messages" if isinstance(given, ChatParameters) else "prompt",
                "context_length_exceeded",
            ) from None

    def searches(self, plan: Plan, grammar: Grammar | None) -> list[Search]:
        engine, prompts, seed = self._engine, plan.prompts, plan.given.seed
        keys = sampling_keys(prompts, secrets.randbits(63) if seed is None else seed)
        completer = Completer(
            prompts,
            keys,
            engine.template,
            engine.positions,
            plan.config,
            grammar,
            fills_context=True,
        )
        return [completer.search(number, plan.hidden) for number in range(len(prompts))]

    def _completion(
        self, given: CompletionParameters, config: GenerationConfig, positions: int
    ) -> Plan:
        engine = self._engine
        if len(given.prompt) * given.n > MOST_SEQUENCES:
            raise ApiError(400, f"a request may have {MOST_SEQUENCES} prompts x n", "prompt")
        size = engine.tokenizer.vocab_size
        if any(not 0 <= x < size for ids in given.prompt if isinstance(ids, list) for x in ids):
            raise ApiError(400, f"a token id lies outside the {size:,} of the vocabulary", "prompt")
        prompts = [self._encoded(prompt, positions) for prompt in given.prompt]
        hidden = skipped_tokens(engine.tokenizer, config.stop) if given.skip_special_tokens else ()
        grammar = partial(Grammar.of_schema, config.json_schema, engine.tokenizer)
        reply = partial(CompletionReply, engine, given)
        return Plan(given, config, prompts, reply, grammar if config.json_schema else None, hidden)

    def _encoded(self, prompt: str | list[int], positions: int) -> EncodedPrompt:
        if isinstance(prompt, str):
            return EncodedPrompt.of(prompt, self._engine.template, "the prompt", positions)
        # Without their texts, all prompts would get the same noise from one seed.
        checked = EncodedPrompt("", prompt).within(positions, "the prompt")
        return checked._replace(text=self._engine.tokenizer.decode(prompt))

    def _chat(self, given: ChatParameters, config: GenerationConfig, positions: int) -> Plan:
        variables = self._effort(given) | given.chat_template_kwargs
        chat = as_chat({"messages": given.messages, "chat_template_kwargs": variables}, "the chat")
        use = ToolUse(given.tools, given.tool_choice, given.parallel_tool_calls)
        continues = given.continue_final_message
        turn = Turn(self._conventions, chat, use, config.json_schema, positions, continues)
        reply = partial(ChatReply, self._engine, given, parser=turn.parser)
        grammar = turn.grammar if turn.is_constrained else None
        return Plan(given, config, [turn.prompt], reply, grammar)

    def _effort(self, given: ChatParameters) -> Json:
        effort = given.reasoning_effort
        if (variables := self._conventions.effort_variables(effort) if effort else {}) is None:
            message = f"the chat template has no setting for the reasoning_effort {effort}"
            raise ApiError(400, message, "reasoning_effort", "unsupported_parameter")
        return variables
