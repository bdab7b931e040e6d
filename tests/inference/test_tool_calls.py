"""What a real template writes for an answer is read back, and is what the grammar allows."""

import json
import re
from functools import cache, partial

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetx import InputError
from fleetx.data.tokenizers.chat_template import ChatTemplate
from fleetx.data.tokenizers.library import ByteTokenizer
from fleetx.inference.chat.conventions import Conventions
from fleetx.inference.chat.formats import FORMATS, Call
from fleetx.inference.chat.grammar import Demands, answer_grammar
from fleetx.inference.chat.parser import Answer, AnswerParser
from fleetx.inference.completions import as_chat
from fleetx.inference.transcript import Transcript
from tests.chats import assistant, user
from tests.data.test_family_chats import TRL

SPECIAL = re.compile(r"<\|[\w/\"]+\|?>|<\w+\|>|<\uff5c[\w▁]+\uff5c>|\[/?[A-Z_]{4,}\]")
LISTS_TOOLS = "{{ tools | tojson if tools }}"  # DeepSeek's own templates do not
OWN = (  # a finetuned model's, in a format of its own
    "{{ tools | tojson }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% for x in m.tool_calls %}<run>{{ x.function.name }} with {{ x.function.arguments | tojson }}"
    "</run>{% endfor %}<|end|>{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
)
GRANITE_3 = (  # a stand-in
    "{% if tools %}Answer with <|tool_call|> and a list: {{ tools | tojson }}{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    "{{ 'assistant: ' if add_generation_prompt }}"
)
SOURCES = {"own": OWN, "granite3": GRANITE_3, "plain": None}
WRITING = {
    "qwen3": "Hermes",
    "plain": "Hermes in one line",
    "qwen3_6": "Qwen3.5",
    "glm4moe": "GLM-4.5",
    "glm4_7": "GLM-4.7",
    "llama3_1": "Llama 3",
    "mistral_nemo": "Mistral Nemo",
    "mistral_7b_v0_3": "Mistral 7B",
    "mistral_medium_3_5": "Mistral",
    "deepseekv3_v4": "DeepSeek-V3",
    "deepseekv3_v5": "DeepSeek-V3.1",
    "gptoss": "harmony",
    "gemma4_v5": "Gemma 4",
    "lfm2_2_5_v3": "LFM2",
    "olmo3_instruct": "OLMo 3",
    "own": None,
}
# Their templates list tools, but take calls only as text. These are as their models write them.
LISTED = '[{"name": "tide", "arguments": {"port": "Oban"}}]'
ONLY_LISTING = {
    "smollm3": f"<tool_call>\n{LISTED[1:-1]}\n</tool_call>",
    "granite3": f"<|tool_call|>{LISTED}",
    "phi4_mini": f"<|tool_call|>{LISTED}<|/tool_call|>",
    "lfm2": '<|tool_call_start|>[tide(port="Oban")]<|tool_call_end|>',
    "olmo3_think": '<function_calls>tide(port="Oban")</function_calls>',
}


def described(**properties):
    return {name: {"description": "It", **own} for name, own in properties.items()}


TIDE = {
    "type": "object",
    "properties": described(
        days={"type": "integer"},
        exact={"type": "boolean"},
        more={"type": "object"},
        port={"type": "string"},
    ),
    "required": ["port"],
}
SCHEMAS = {"tide": TIDE, "tide_now": {"type": "object", "properties": {}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Tells", "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
OBAN = Call("tide", {"port": "Oban"})
as_text = partial(json.dumps, sort_keys=True)  # in which true is not 1

texts = st.lists(st.sampled_from([*"a1 \n\"'\\{},)=<é🙂", "true"]), max_size=6).map("".join)
leaves = st.none() | st.booleans() | st.integers(-99, 99) | st.just(-1.5) | texts
optional = {"days": st.integers(-9, 99), "exact": st.booleans()}
optional["more"] = st.dictionaries(st.sampled_from("ab"), leaves | st.lists(leaves, max_size=2))
arguments = st.fixed_dictionaries({"port": texts}, optional=optional)
calls = st.just(Call("tide_now", {})) | arguments.map(partial(Call, "tide"))


@cache
def conventions(name):
    source = SOURCES[name] if name in SOURCES else (TRL / f"{name}.jinja").read_text("utf-8")
    source = LISTS_TOOLS + source if "deepseek" in name else source
    special = SPECIAL.findall(f"{source}<|constrain|><|tool_call_start|>")
    special += ["<|assistant|>"] if name == "own" else []
    return Conventions(ChatTemplate(ByteTokenizer().with_template(source, special)))


def message_with(made, content="", **more):
    listed = [{"id": f"call0000{n}", "function": x._asdict()} for n, x in enumerate(made)]
    return assistant(content, tool_calls=listed, **more)


def chat_of(*messages, tools=TOOLS):
    return as_chat({"messages": [user("Tide?"), *messages], "tools": tools}, "a chat")


def taught(own, message):
    """The stage after the prompt, and the tokens that the template has for this answer."""
    template = own.template
    stage = own.stage_after(prompt := template.render(chat_of(), True))
    thought = {"reasoning_content": "So."} if stage == "reasoning" else {}
    whole = template.render(chat_of(thought | message))
    assert whole.startswith(prompt)
    said = template.end_pattern.split(whole[len(prompt) :])[0]
    return stage, template.encode([said])[0].tolist()


def shown(own, tokens):
    transcript = Transcript(own.template.tokenizer, [256], markup=own.template.markup)
    for token in [*tokens, 256]:
        transcript = transcript.extended(token)
    return transcript.text


def parsed(parser, text, cuts=()):
    places, whole = [0, *sorted(cuts), None], Answer()
    for start, stop in zip(places, places[1:], strict=False):  # noqa: RUF007
        new = parser.add(text[start:stop], is_last=stop is None)
        whole = Answer(*(getattr(whole, x) + getattr(new, x) for x in vars(whole)))
    return whole


def allowed(guide, own):
    guide.restrict(values := np.zeros(own.template.tokenizer.vocab_size, np.float32), [256])
    return np.flatnonzero(values == 0)


def accepts(grammar, own, tokens):
    guide = grammar.guide()
    for token in tokens:
        if token not in allowed(guide, own):
            return False
        guide.take(token)
    return 256 in allowed(guide, own)


@pytest.mark.parametrize("name", WRITING)
@settings(max_examples=10)
@given(made=st.lists(calls, min_size=1, max_size=3), data=st.data())
def test_calls_are_read_back_whole_and_in_any_pieces(name, made, data):
    own = conventions(name)
    assert own.require_tools() == FORMATS.get(WRITING[name], own.call_format)
    made = made if own.takes_parallel_calls else made[:1]
    stage, tokens = taught(own, message_with(made))
    text = shown(own, tokens)
    for cuts in ((), range(len(text)), data.draw(st.lists(st.integers(0, len(text))))):
        answer = parsed(own.parser(stage, SCHEMAS), text, cuts)
        assert (answer.content.strip(), answer.reasoning) == (
            "",
            "So." if stage == "reasoning" else "",
        )
        assert as_text(answer.calls) == as_text(made)


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_6", "glm4moe", "gptoss", "gemma4_v5", "mistral_medium_3_5"]
)
def test_reasoning_comes_apart_and_only_what_follows_it_is_constrained(name):
    own, thought = conventions(name), "So {\n\nhm"
    for content, made in (('{"port": "Oban"}', []), ("", [OBAN])):
        stage, tokens = taught(own, message_with(made, content, reasoning_content=thought))
        text = shown(own, tokens)
        for cuts in ((), range(len(text))):
            assert parsed(own.parser(stage, SCHEMAS), text, cuts) == Answer(thought, content, made)
        for demands, is_met in (
            (Demands(TIDE), not made),
            (Demands(TIDE | {"required": ["days"]}), False),
            (Demands(None, SCHEMAS, must_call=True), bool(made)),
            (Demands(TIDE, SCHEMAS), True),
            (Demands(None, SCHEMAS), True),
        ):
            if not (made and name == "gptoss"):  # whose model orders a call's header otherwise
                assert accepts(answer_grammar(own, stage, demands), own, tokens) == is_met


@pytest.mark.parametrize(
    "name", sorted(WRITING.keys() - {"gptoss", "mistral_nemo", "mistral_7b_v0_3"})
)
def test_the_grammar_allows_the_templates_own_calls_and_no_wrong_ones(name):
    """Those left out write what a model need not: a call's id, or a header in another order."""
    own = conventions(name)

    def is_allowed(*made, content="", **demands):
        stage, tokens = taught(own, message_with(made, content))
        return accepts(answer_grammar(own, stage, Demands(None, SCHEMAS, **demands)), own, tokens)

    full = Call("tide", {"days": 3, "more": {}, "port": "a, b <"})
    assert is_allowed(full, must_call=True) and is_allowed(Call("tide_now", {}))
    assert is_allowed(content="High") and is_allowed(OBAN, content="Wait." * ("gemma" not in name))
    assert not is_allowed(content="High", must_call=True)
    assert not is_allowed(Call("tide", {"days": 3})) and not is_allowed(Call("ebb", {}))
    assert not is_allowed(Call("tide", {"days": "a", "port": "a"}))
    if own.takes_parallel_calls:
        assert is_allowed(OBAN, full) and not is_allowed(OBAN, full, may_call_several=False)


BOUNDED = {
    "type": "object",
    "properties": {
        "a": {"type": "string", "minLength": 1, "maxLength": 3},
        "b": {"anyOf": [{"enum": ["12", "x y"]}, {"type": "null"}]},
        "c": {"type": "string", "pattern": "^[0-9]{2}$"},
        "d": {"type": "array", "items": {"$ref": "#/$defs/day"}, "maxItems": 2},
        "e": {"anyOf": [{"$ref": "#/$defs/day"}, {"type": "string", "maxLength": 1}]},
        "f": {"type": ["string", "null"], "maxLength": 2},
        "g": {"type": "string", "enum": ["a", "too long", None], "maxLength": 2},
        "h": {"type": "boolean"},
    },
    "required": ["b", "e"],
    "$defs": {"day": {"type": "integer", "minimum": 5, "maximum": 31}},
}


@pytest.mark.parametrize("name", [*WRITING, *ONLY_LISTING])
def test_whatever_the_grammar_allows_is_read_as_calls_that_follow_their_schema(name):
    own, random = conventions(name), np.random.default_rng(0)
    grammar = answer_grammar(own, "answer", Demands(None, {"f": BOUNDED}, must_call=True))
    for _ in range(4):
        guide, tokens = grammar.guide(), []
        while (token := int(random.choice(allowed(guide, own)))) != 256:
            tokens.append(token)
            guide.take(token)
        answer = parsed(own.parser("answer", {"f": BOUNDED}), text := shown(own, tokens))
        assert answer.calls and not answer.content.strip(), text
        for call in answer.calls:
            jsonschema.validate(call.arguments, BOUNDED | {"additionalProperties": False})


@pytest.mark.parametrize(("name", "said"), ONLY_LISTING.items())
def test_a_template_that_only_lists_tools_gets_earlier_calls_as_text(name, said):
    own, result = conventions(name), {"role": "tool", "content": "High at six"}
    chat = chat_of(message_with([OBAN]), result, tools=[])
    assert parsed(own.parser("answer", SCHEMAS), said) == Answer(calls=[OBAN])
    prompt = own.template.render_whole(own.adapted(chat, TOOLS), True)
    assert prompt.index("tide_now") < prompt.rindex(said) < prompt.index("High at six")


@pytest.mark.parametrize("name", WRITING)
def test_an_applications_calls_and_results_reach_each_template(name):
    own, ports = conventions(name), {"call_a": "Oban", "toolu_01-b": "Mallaig"}
    listed = [
        {
            "id": x,
            "type": "function",
            "function": {"name": "tide", "arguments": f'{{"port":"{y}"}}'},
        }
        for x, y in ports.items()
    ]
    results = [{"role": "tool", "tool_call_id": x, "content": f"High{x[-1]}"} for x in ports]
    message = assistant("Wait.", reasoning_content="So.", tool_calls=listed)
    chat = own.adapted(chat_of(message, *results, tools=[]), [{"function": {"name": "tide"}}])
    prompt = own.template.render_whole(chat, True)
    assert prompt.index("Oban") < prompt.index("Higha") < prompt.index("Highb")
    assert prompt.index("Mallaig") < prompt.index("Highb")


def calling(*ids):
    return assistant("", tool_calls=[{"id": x, "function": {"name": f"f{x}"}} for x in ids])


def results(*ids):
    return [{"role": "tool", "tool_call_id": x, "content": "High"} for x in ids]


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        (results("a"), "tool_call_id 'a' does not follow"),
        ([calling("a"), *results("b")], "tool_call_id 'b' does not follow"),
        ([calling("a"), *results("a"), user("So?"), *results("a")], "'a' does not follow"),
        ([calling("a")], "'fa' in message 2 is not followed"),
        ([calling("a"), user("So?")], "'fa' in message 2 is not followed"),
        ([calling("a", "b"), *results("b", "b")], "'fa' in message 2 is not followed"),
        ([calling("a", "b"), *results(None)], "'fb' in message 2 is not followed"),
    ],
)
def test_a_tool_loop_that_loses_a_call_or_a_result_is_refused(messages, words):
    with pytest.raises(InputError, match=words):
        conventions("plain").adapted(chat_of(*messages, tools=[]))


@pytest.mark.parametrize("ids", [("b", "a"), (None, None), ("b", None)])
def test_results_need_neither_their_calls_order_nor_an_id(ids):
    chat = conventions("plain").adapted(chat_of(calling("a", "b"), *results(*ids), tools=[]))
    assert [x["role"] for x in chat.messages] == ["user", "assistant", "tool", "tool"]


@pytest.mark.parametrize(
    ("name", "words"),
    [("smollm2", "ignores tools"), ("minicpm5", "format that fleetx cannot read")],
)
def test_a_template_that_cannot_serve_tools_is_named(name, words):
    with pytest.raises(InputError, match=words):
        conventions(name).require_tools()


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "gptoss",
            "<think>So</think><|channel|>commentary<|message|>Wait.</think><|channel|>commentary "
            'to=functions.tide <|constrain|>json<|message|>{"port":"Oban"}',
            Answer("So", "Wait.", [OBAN]),
        ),
        (
            "qwen3",
            'A\n<tool_call>{"arguments": "{\\"port\\": \\"</tool_call>\\"}", "name": "tide"}'
            "</tool_call>\nB ",
            Answer("", "A\nB ", [Call("tide", {"port": "</tool_call>"})]),
        ),
        ("mistral_medium_3_5", '[TOOL_CALLS]tide[CALL_ID]a1[ARGS]{"port": "Oban"}', None),
        ("llama3_1", '<|python_tag|>{"name": "tide", "parameters": {"port": "Oban"}}', None),
        ("lfm2", "<|tool_call_start|>[ tide( port = '\\x4fban', ) ]<|tool_call_end|>", None),
    ],
)
def test_other_spellings_that_models_use(name, text, expected):
    for cuts in ((), range(len(text))):
        answer = parsed(conventions(name).parser("start", SCHEMAS), text, cuts)
        assert answer == (expected or Answer(calls=[OBAN]))


def test_a_tool_that_is_not_strict_is_limited_to_one_call_whatever_its_schema():
    own, tools = conventions("qwen3_6"), {"tide": TIDE | {"not": {"required": ["days"]}}}
    with pytest.raises(InputError, match="the tool tide: not beside properties cannot be"):
        answer_grammar(own, "reasoning", Demands(None, tools))
    demands = Demands(None, tools, loose=["tide"], may_call_several=False)
    grammar = answer_grammar(own, "reasoning", demands)
    assert accepts(grammar, own, taught(own, message_with([OBAN]))[1])
    assert not accepts(grammar, own, taught(own, message_with([OBAN, OBAN]))[1])


def test_the_tags_around_ernies_answer_are_no_part_of_it():
    parser = AnswerParser("reasoning", wrappers={"<response>": "</response>"})
    text = "So.\n</think>\n<response>\nHigh\n</response>\n"
    assert parsed(parser, text, range(len(text))) == Answer("So.", "High")


@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
def test_a_call_that_is_cut_off_or_to_an_unknown_function_stays_text(form):
    whole = form.written([Call("tide", {"port": "Oban", "days": 2})])
    for text in (form.written([Call("ebb", {})]), *(whole[:n] for n in range(len(whole)))):
        assert parsed(AnswerParser("start", form, SCHEMAS), text) == Answer(content=text)


@pytest.mark.parametrize(
    "value",
    ["__import__('os').getpid()", "1 + 1", "1e999", "nan", '"\\ud800"', "[" * 5000, "'\\x'"],
)
def test_only_literals_that_json_can_hold_are_arguments(value):
    text = f"<|tool_call_start|>[tide(port={value})]<|tool_call_end|>"
    assert parsed(AnswerParser("start", FORMATS["LFM2"], SCHEMAS), text) == Answer(content=text)


@pytest.mark.parametrize("name", ["Hermes", "Qwen3.5", "Llama 3", "harmony", "Granite 3"])
@given(data=st.data())
def test_any_text_gives_the_same_in_any_pieces_and_loses_no_word(name, data):
    form = FORMATS[name]
    pieces = [*"~ \n{<", "<think>", "</think>", form.start, form.end, form.written([OBAN])]
    text = "".join(data.draw(st.lists(st.sampled_from(pieces), max_size=10)))
    stage = data.draw(st.sampled_from(["start", "reasoning", "answer", "text"]))
    whole = parsed(AnswerParser(stage, form, SCHEMAS), text)
    for cuts in (range(len(text)), data.draw(st.lists(st.integers(0, len(text))))):
        assert parsed(AnswerParser(stage, form, SCHEMAS), text, cuts) == whole
    rest = whole.reasoning + whole.content
    assert (rest.count("~"), rest.count("Oban")) == (
        text.count("~"),
        text.count("Oban") - len(whole.calls),
    )
    if not whole.calls and "think>" not in text and stage != "reasoning":
        assert whole.content == text


@pytest.mark.parametrize(
    ("name", "effort", "expected"),
    [
        ("gptoss", "low", {"reasoning_effort": "low"}),
        ("qwen3", "none", {"enable_thinking": False}),
        ("qwen3", "high", {"enable_thinking": True}),
        ("qwen2_5", "none", {}),
        ("qwen2_5", "high", None),
        ("qwen3_thinking_2507", "none", None),
    ],
)
def test_a_reasoning_effort_goes_to_the_variables_that_a_template_heeds(name, effort, expected):
    assert conventions(name).effort_variables(effort) == expected
