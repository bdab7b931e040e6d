"""From a request's body to the searches that answer it, and to its reply."""

import json
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from fleetx.config.resolve import with_options
from fleetx.config.schema import GenerationConfig
from fleetx.inference.chat.conventions import Conventions, parameters_of, stage_within
from fleetx.inference.chat.grammar import Demands, answer_grammar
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
    NamedTool,
    Parameters,
    parsed,
)
from fleetx.inference.server.replies import ChatReply, CompletionReply, Reply


@dataclass(frozen=True)
class Plan:
    given: Parameters
    config: GenerationConfig
    prompts: list[EncodedPrompt]
    reply: Callable[[list[Search]], Reply]
    compile: Callable[[], Grammar] | None  # which may take long


class Planner:
    def __init__(self, model: LanguageModel) -> None:
        self._engine, self._conventions = model.engine, Conventions(model.engine.template)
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
            prompts, keys, engine.template, engine.positions, plan.config, grammar, True
        )
        return [completer.search(number) for number in range(len(prompts))]

    def _completion(
        self, given: CompletionParameters, config: GenerationConfig, positions: int
    ) -> Plan:
        engine = self._engine
        if len(given.prompt) * given.n > MOST_SEQUENCES:
            raise ApiError(400, f"a request may have {MOST_SEQUENCES} prompts x n", "prompt")
        size = engine.tokenizer.vocab_size
        if any(not 0 <= x < size for ids in given.prompt if isinstance(ids, list) for x in ids):
            raise ApiError(400, f"a token id lies outside the {size:,} of the vocabulary", "prompt")
        prompts = [
            EncodedPrompt.of(x, engine.template, "the prompt", positions)
            if isinstance(x, str)
            else EncodedPrompt("", x).within(positions, "the prompt")
            for x in given.prompt
        ]
        grammar = partial(Grammar.of_schema, config.json_schema, engine.tokenizer)
        reply = partial(CompletionReply, engine, given)
        return Plan(given, config, prompts, reply, grammar if config.json_schema else None)

    def _chat(self, given: ChatParameters, config: GenerationConfig, positions: int) -> Plan:
        own, variables = self._conventions, self._effort(given) | given.chat_template_kwargs
        chat = as_chat({"messages": given.messages, "chat_template_kwargs": variables}, "the chat")
        offered = [] if given.tool_choice == "none" else given.tools
        tools = [tool.model_dump(exclude_none=True) for tool in offered]
        last, continues = chat.messages[-1], given.continue_final_message
        if continues is None:
            continues = last["role"] == "assistant" and "tool_calls" not in last
        elif continues and "tool_calls" in last:
            raise ApiError(400, "a message with tool calls cannot be continued", "messages")
        chat = own.adapted(chat, tools)
        prompt = EncodedPrompt.of(chat, own.template, chat.where, positions, continues)
        stage = stage_within(last) if continues else own.stage_after(prompt.text)
        demands = _demands(given, tools, json.loads(config.json_schema or "null"))
        grammar = partial(answer_grammar, own, stage, demands) if demands else None
        parser = partial(own.parser, stage, parameters_of(tools))
        reply = partial(ChatReply, self._engine, given, parser=parser)
        return Plan(given, config, [prompt], reply, grammar)

    def _effort(self, given: ChatParameters) -> Json:
        effort = given.reasoning_effort
        if (variables := self._conventions.effort_variables(effort) if effort else {}) is None:
            message = f"the chat template has no setting for the reasoning_effort {effort}"
            raise ApiError(400, message, "reasoning_effort", "unsupported_parameter")
        return variables


def _demands(given: ChatParameters, tools: list[Json], schema: Json | None) -> Demands | None:
    """None if the model may write anything."""
    parameters, several = parameters_of(tools), given.parallel_tool_calls
    if isinstance(given.tool_choice, NamedTool):
        name = given.tool_choice.function.name
        return Demands(tools={name: parameters[name]}, must_call=True, may_call_several=False)
    if given.tool_choice == "required":
        return Demands(tools=parameters, must_call=True, may_call_several=several)
    loose = parameters.keys() - {x.function.name for x in given.tools if x.function.strict}
    if schema is None and len(loose) == len(tools) and (several or not tools):
        return None
    return Demands(schema, parameters, loose=loose, may_call_several=several)
