"""Tools, reasoning and schemas, through OpenAI's own client."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

import fleetx
from fleetx.inference.chat import turn
from fleetx.inference.search import Sampling
from tests import tokenizer_kinds as kinds
from tests.chats import assistant, user
from tests.data.test_family_chats import TRL
from tests.inference.test_server_failures import served
from tests.serving import serving


class Tide(BaseModel):
    """Tells the tide."""

    port: Literal["Oban", "Mallaig"]
    days: int = Field(ge=1, le=7)


TOOL = openai.pydantic_function_tool(Tide, name="tide")
ASK = {"model": "m", "messages": [user("Tide?")], "seed": 1}
CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Oban", "days": %d}}\n</tool_call>'
LOOSE = [{"type": "function", "function": TOOL["function"] | {"strict": False}}]
POSITIONS = 2048


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A random one with Qwen3's template, whose markers are special tokens here."""
    backend = kinds.byte_level()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>", "<tool_call>", "</tool_call>"])
    backend.add_special_tokens(["<think>", "</think>"])
    settings = {"chat_template": (TRL / "qwen3.jinja").read_text("utf-8")}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("tools"))
        kinds.model_with(backend, "llama", settings, max_position_embeddings=POSITIONS)
    return fleetx.load_model(folder / "hf")


@pytest.fixture(scope="module")
def client(model):
    with served(model) as client:
        yield client


@pytest.fixture
def say(model, monkeypatch):
    """Puts an answer into the model's mouth, and returns the list of the prompts that it gets."""
    tokenizer, extend = model.engine.tokenizer, Sampling.extend

    def script(text):
        tokens, prompts = tokenizer.encode([f"{text}<|im_end|>"])[0].tolist(), []

        def scripted(search, drawn, logits):
            prompts.extend([] if search.length else [tokenizer.decode(search.prompt.tolist())])
            extend(search, [x._replace(token=tokens[search.length]) for x in drawn], logits)

        monkeypatch.setattr(Sampling, "extend", scripted)
        return prompts

    return script


def both_ways(client, **request):
    """The choices of the whole reply, and of the stream as the client puts it together."""
    yield from client.chat.completions.create(**request).choices
    with client.chat.completions.stream(**request) as stream:
        yield from stream.until_done().current_completion_snapshot.choices


def test_parallel_calls_with_reasoning_go_out_and_come_back_as_they_were_written(client, say):
    said = f"<think>\nAsk.\n</think>\n\nWait.\n{CALL % 1}\n{CALL % 2}"
    prompts = say(said)
    for choice in [*both_ways(client, **ASK, tools=LOOSE, n=2)]:
        message, calls = choice.message, choice.message.tool_calls
        assert (message.reasoning_content, message.content) == ("Ask.", "Wait.")
        assert (choice.finish_reason, len({x.id for x in calls})) == ("tool_calls", 2)
        assert [Tide.model_validate_json(x.function.arguments).days for x in calls] == [1, 2]
        results = [{"role": "tool", "tool_call_id": x.id, "content": "High"} for x in calls]
        later = say("High.")
        reply = client.chat.completions.create(
            model="m", messages=[*ASK["messages"], message, *results], tools=LOOSE
        )
        assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (
            "High.",
            "stop",
        )
        assert later[0].startswith(f"{prompts[0]}{said}<|im_end|>")
        assert later[0].count("<tool_response>\nHigh\n") == 2


def test_a_call_alone_has_no_content_and_one_that_is_cut_off_or_unwanted_is_text(client, say):
    prompts = say(CALL % 1)
    assert client.chat.completions.create(**ASK, tools=LOOSE).choices[0].message.content is None
    for choice in both_ways(client, **ASK, tools=LOOSE, max_tokens=9):
        assert (choice.message.tool_calls, choice.finish_reason) == (None, "length")
        assert choice.message.content.startswith('<tool_call>\n{"')
    (choice,) = client.chat.completions.create(**ASK, tools=LOOSE, tool_choice="none").choices
    assert (choice.message.content, choice.message.tool_calls) == (CALL % 1, None)
    assert "Tells the tide" in prompts[0] and "Tells the tide" not in prompts[-1]


@pytest.mark.parametrize(
    "choosing",
    [
        {"tool_choice": {"type": "function", "function": {"name": "tide"}}},
        {"tool_choice": "required", "parallel_tool_calls": False},
    ],
)
def test_a_random_model_is_forced_to_make_one_call_that_follows_its_schema(client, choosing):
    for choice in both_ways(client, **ASK, **choosing, tools=LOOSE, n=2, reasoning_effort="none"):
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "tide")
        Tide.model_validate_json(call.function.arguments)


def test_a_strict_tool_follows_its_schema_once_the_model_opens_a_call(client, model):
    ids = model.engine.tokenizer.special_tokens()
    request = ASK | {"logit_bias": {ids["<tool_call>"]: 100}, "parallel_tool_calls": False}
    (choice,) = client.chat.completions.parse(**request, tools=[TOOL]).choices
    (call,) = choice.message.tool_calls
    assert isinstance(call.function.parsed_arguments, Tide)


def test_a_random_model_answers_in_json(client):
    request = ASK | {"n": 4, "temperature": 1.5, "reasoning_effort": "none"}
    reply = client.chat.completions.parse(**request, response_format=Tide)
    assert all(isinstance(choice.message.parsed, Tide) for choice in reply.choices)
    request |= {"response_format": {"type": "json_object"}, "max_tokens": 6}
    reply = client.chat.completions.create(**request)
    assert all(choice.message.content.lstrip().startswith("{") for choice in reply.choices)


def test_a_schema_after_the_assistants_last_word_gets_a_new_answer(client):
    request = ASK | {"messages": [user("Tide?"), assistant("High.")], "reasoning_effort": "none"}
    (choice,) = client.chat.completions.parse(**request, response_format=Tide).choices
    assert isinstance(choice.message.parsed, Tide)
    continuing = {"continue_final_message": True}
    with pytest.raises(openai.BadRequestError, match="continued cannot follow a schema"):
        client.chat.completions.parse(**request, response_format=Tide, extra_body=continuing)


def test_a_completion_skips_special_tokens_but_stops_at_them(client, say):
    say("a<think>b<tool_call>z<|endoftext|>")
    for more, text in (
        ({}, "abz"),
        ({"stop": "<tool_call>"}, "ab"),
        ({"skip_special_tokens": False, "stop": "z"}, "a<think>b<tool_call>"),
    ):
        (choice,) = client.completions.create(model="m", prompt="x", extra_body=more).choices
        assert (choice.text, choice.finish_reason) == (text, "stop")


def test_a_prompt_of_ids_is_sampled_as_its_text_is(client, model):
    texts, ask = ["the cat", "sat"], partial(client.completions.create, model="m", seed=1)
    ids = [x.tolist() for x in model.engine.tokenizer.encode(texts)]
    alone = [ask(prompt=text).choices[0].text for text in texts]
    assert [choice.text for choice in ask(prompt=ids).choices] == alone


def test_python_responds_as_the_server_does(client, model):
    request = {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False}
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    (call,) = (
        client.chat.completions.create(**ASK, **request, extra_body=off)
        .choices[0]
        .message.tool_calls
    )
    own = fleetx.load_model(model.engine.name)  # since the server is using that one
    (ours,) = own.respond(ASK["messages"], **request, **off, seed=1).message["tool_calls"]
    assert ours["function"] == call.function.model_dump()
    opening = {own.engine.tokenizer.special_tokens()["<think>"]: 100}
    closing = {own.engine.tokenizer.special_tokens()["</think>"]: 4}
    response = own.respond(ASK["messages"], json_schema=Tide, logit_bias=opening | closing, seed=1)
    assert response.message["reasoning_content"] == response.reasoning != ""
    Tide.model_validate_json(response.message["content"])


def test_without_max_tokens_a_chat_fills_the_context(client, model):
    ends = dict.fromkeys(model.engine.template.end_tokens.values(), -100)
    messages = [user("~" * (POSITIONS - 1100))]
    reply = client.chat.completions.create(model="m", messages=messages, logit_bias=ends)
    assert reply.usage.total_tokens == POSITIONS and reply.usage.completion_tokens > 1024


def test_others_are_served_while_a_grammar_is_compiled(client, monkeypatch):
    has_begun, may_end, compile_ = threading.Event(), threading.Event(), turn.answer_grammar

    def slowly(*given):
        has_begun.set(), may_end.wait(60)
        return compile_(*given)

    monkeypatch.setattr(turn, "answer_grammar", slowly)
    ask = client.with_options(timeout=30).chat.completions.create
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(ask, **ASK, max_tokens=1, response_format={"type": "json_object"})
        assert has_begun.wait(60) and ask(**ASK, max_tokens=1).choices and not waiting.done()
        may_end.set()
        assert waiting.result().choices


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


def answering(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def forcing(schema):
    tool = {"type": "function", "function": {"name": "tide", "parameters": schema}}
    return {"tools": [tool], "tool_choice": "required"}


@pytest.mark.parametrize(
    ("more", "words"),
    [
        (answering(nested(80)), "too deep"),
        (answering({"enum": [*range(30000)]}), "too large"),
        (answering({"type": "array", "uniqueItems": True}), "cannot be enforced.*uniqueItems"),
        (answering("schema.json"), "response_format.json_schema.schema"),
        ({"response_format": {"type": "json_schema"}}, "need each other"),
        ({"response_format": {"type": "object"}}, 'write response_format as .*"schema"'),
        ({"response_format": {"type": "json_schema", "schema": {}}}, "write response_format as"),
        ({"tools": [TOOL["function"]]}, 'write tools as .*"function"'),
        (forcing({"properties": {"a": nested(80)}}), "tide: .* too deep"),
        (forcing({"properties": {"a": {"not": {}}}}), "cannot be enforced"),
        (forcing({"type": "string"}), "the tool tide: .* type object"),
        ({"tools": LOOSE * 2}, "two tools are called tide"),
        ({"tools": [{"type": "function", "function": {"name": "a b"}}]}, "tools.0.function.name"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tool_choice": "any"}, "auto, none, required or"),
        ({"tools": LOOSE, "tool_choice": {"function": {"name": "ebb"}}}, "ebb.*, which is not in"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_done_gets_a_400(client, more, words):
    with pytest.raises(openai.BadRequestError, match=words):
        client.chat.completions.create(**ASK, extra_body=more)


def test_the_responses_api_is_told_which_routes_there_are(client):
    with pytest.raises(openai.NotFoundError, match=r"/v1/responses.*, only .*/v1/chat/completions"):
        client.responses.create(model="m", input="Tide?")


@pytest.mark.slow
def test_granite_completes_a_tool_loop_whole_and_streamed():
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_weather", "description": "The weather in a city", "parameters": city}
    request = {"model": "m", "tools": [{"type": "function", "function": function}]}
    request |= {"temperature": 0, "max_tokens": 80}
    question = user("What is the weather in Boston?")
    with serving("ibm-granite/granite-4.0-350m") as client:
        for choice in both_ways(client, **request, messages=[question]):
            (call,) = choice.message.tool_calls
            assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
            assert json.loads(call.function.arguments) == {"city": "Boston"}
        result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}
        for answer in both_ways(client, **request, messages=[question, choice.message, result]):
            assert (answer.finish_reason, answer.message.tool_calls) == ("stop", None)
            assert "17" in answer.message.content
        forced = {"messages": [user("Hello from Lima!")], "tool_choice": "required"}
        call, *_ = client.chat.completions.create(**request, **forced).choices[0].message.tool_calls
        assert json.loads(call.function.arguments).keys() == {"city"}
