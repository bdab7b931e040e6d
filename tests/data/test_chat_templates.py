"""From chats to tokens and targets, against transformers' chat templates."""

import json
from pathlib import Path

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from fleetx import InputError
from fleetx.data.finetuning.preferences import PreferenceEncoder
from fleetx.data.tokenizers.chat_template import ChatTemplate
from fleetx.data.tokenizers.loading import load_tokenizer
from fleetx.inference.completions import EncodedPrompt
from tests import tokenizer_kinds as kinds
from tests.chats import (
    CALL,
    CHATML,
    END,
    FORGETS,
    TOOLS,
    TURNS,
    assistant,
    examples,
    marked,
    user,
    with_template,
)

SMOLLM2, GRANITE = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
)


@pytest.mark.parametrize(
    ("name", "tools"), [(SMOLLM2, None), (GRANITE, None), (GRANITE, TOOLS)], ids=str
)
@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
def test_ids_are_those_of_apply_chat_template(name, tools, system):
    template, peer = (
        ChatTemplate(load_tokenizer(name)),
        transformers.PreTrainedTokenizerFast.from_pretrained(name),
    )

    def theirs(messages, **more):
        return peer.apply_chat_template(system + messages, tools=tools, **more)["input_ids"]

    prompt = EncodedPrompt.of({"messages": system + TURNS[:3], "tools": tools}, template, "it")
    assert prompt.ids == theirs(TURNS[:3], add_generation_prompt=True)
    (example,) = examples([{"messages": system + TURNS, "tools": tools}], template)
    assert [*example.tokens, example.targets[-1]] == theirs(TURNS)[:-1]  # a line feed follows
    assert (
        peer.decode(example.targets).strip("\n") == f"High.\n{peer.eos_token}Low  {peer.eos_token}"
    )


def test_tool_calls_are_learnt_through_the_template_as_transformers_renders_them():
    source = CHATML.replace(
        "{{ m.content }}",
        "{% generation %}{{ m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}"
        "{% endfor %}{% endgeneration %}",
    )
    source = "{{ tools | tojson(indent=1) }}" + source
    backend = kinds.byte_level()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    kinds.save(
        backend,
        chat_template=[
            {"name": "default", "template": CHATML},
            {"name": "tool_use", "template": source},
        ],
    )
    chat = [
        user("Tide?"),
        assistant("", tool_calls=[CALL]),
        {"role": "tool", "content": "high"},
        assistant("High"),
    ]
    openai = json.loads(json.dumps(chat))
    openai[1] |= {"content": None}
    openai[1]["tool_calls"][0]["function"]["arguments"] = '{"port": "Oban"}'
    template = ChatTemplate(load_tokenizer("hf"))
    (example,) = examples([{"messages": openai, "tools": json.dumps(TOOLS)}], template)
    peer = transformers.AutoTokenizer.from_pretrained("hf")
    assert [*example.tokens, example.targets[-1]] == peer.apply_chat_template(chat, tools=TOOLS)[
        "input_ids"
    ][:-1]
    assert peer.decode(example.targets) == json.dumps(CALL["function"]) + "<|im_end|>High<|im_end|>"


@pytest.mark.parametrize("backend", [kinds.byte_level, kinds.sentencepiece_like])
def test_a_border_inside_a_token_keeps_the_tokens_of_the_whole_text(backend):
    kinds.save(backend())
    template = ChatTemplate(tokenizer := load_tokenizer("hf"))
    peer = transformers.AutoTokenizer.from_pretrained("hf")

    @given(st.integers(0, 22))
    def check(border):
        text = "the cat sat on the wall"
        (found,) = examples([{"prompt": text[:border], "response": text[border:]}], template)
        whole = peer(text)["input_ids"]
        assert found.tokens.tolist()[-len(whole) :] == whole
        assert tokenizer.decode(found.targets[:-1].tolist()).strip().endswith(text[border:].strip())

    check()
    (found,) = examples([{"messages": [user("the"), assistant("cat")]}], template)
    assert found.tokens.tolist() == peer("user: the\nassistant: cat")["input_ids"]


CALLS = (
    "{% for m in messages %}{% if m.tool_calls %}{{ m.tool_calls[0].function.arguments | tojson }}"
    "{% else %}{{ m.content }}{% endif %}{{ eos_token if m.role == 'assistant' else ';' }}"
    "{% endfor %}"
)
WITH_A_CALL = [
    user("a"),
    assistant(None, tool_calls=[CALL]),
    {"role": "tool", "content": "high"},
    assistant("b"),
]


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
        "{{ raise_exception('Take turns.') if m.role != loop.cycle('user', 'assistant') }}"
        "{% endfor %}" + CALLS,
        "{{ raise_exception('A call needs a result.') if messages[-1].tool_calls }}" + CALLS,
        "{{ raise_exception('No answer.') if messages[-1].role != 'assistant' }}" + CALLS,
        "{{ raise_exception('No day.') if not day }}" + CALLS,
        CALLS.replace("if m.tool_calls", "if m.content is none"),
        CALLS.replace("| tojson", "+ ''"),
        CALLS.replace("| tojson", ""),
        CALLS.replace("m.content", "m.content[0].text"),
    ],
    ids=["turns", "result", "answer", "variable", "null", "text", "unquoted", "parts"],
)
def test_a_template_gets_the_row_in_the_form_that_it_insists_on(source):
    row = {"messages": WITH_A_CALL, "chat_template_kwargs": {"day": 1}}
    assert marked(row, with_template(source)) == [f'a;[{{"port": "Oban"}}{END}]high;[b{END}]']


def test_arguments_and_results_reach_the_template_as_they_are_written():
    call = {"function": {"name": "tide", "arguments": '{"a":1}'}}
    result = {"role": "tool", "content": {"high": 6}}
    row = {"messages": [user("a"), assistant(None, tool_calls=[call]), result, assistant("b")]}
    source = CALLS.replace("| tojson", "+ ''").replace("m.content", "m.content.high or m.content")
    assert marked(row, with_template(source)) == [f'a;[{{"a":1}}{END}]6;[b{END}]']


@pytest.mark.parametrize("content", ["m.content + ''", "m.content if m.content is string"])
def test_a_result_is_json_text_for_a_template_that_refuses_or_drops_an_object(content):
    row = {"messages": [*WITH_A_CALL[:2], {"role": "tool", "content": {"é": None}}, assistant("b")]}
    template = with_template(CALLS.replace("m.content", content))
    assert marked(row, template) == [f'a;[{{"port": "Oban"}}{END}]{{"é": null}};[b{END}]']


@pytest.mark.parametrize("content", [{"high": 6}, [{"high": 6}]])
def test_an_answer_that_is_data_is_told_to_become_json(content):
    with pytest.raises(InputError, match=r"json\.dumps"):
        marked({"messages": [user("a"), assistant(content)]}, with_template(CALLS))


def test_the_token_that_opens_the_next_message_can_end_an_answer():
    source = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
    source += "{{ '<|assistant|>' if add_generation_prompt }}"
    template = with_template(source, "<|user|>", "<|assistant|>")
    row = {"messages": [user("a"), assistant("b"), user("c"), assistant("d")]}
    assert marked(row, template) == ["<|user|>a<|assistant|>[b<|user|>]c<|assistant|>[d<|user|>]"]
    assert template.tokenizer.special_tokens()["<|user|>"] in template.carried().end_ids


def test_a_text_that_spells_out_bos_gets_one():
    kinds.save(kinds.sentencepiece_like())
    template = ChatTemplate(load_tokenizer("hf"))
    (bos,) = template.tokenizer.prefix
    prompt = template.tokenizer.spelling(bos) + "the"
    found = examples([{"prompt": prompt, "completion": " cat"}], template)
    found += examples(
        [{"prompt": prompt, "chosen": " a", "rejected": " b"}], template, PreferenceEncoder
    )
    for ids in [*(x.tokens.tolist() for x in found), EncodedPrompt.of(prompt, template, "it").ids]:
        assert (ids[0], ids.count(bos)) == (bos, 1)


def test_an_end_token_is_learnt_though_the_tokenizer_splits_special_tokens():
    backend = kinds.byte_level()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    kinds.save(backend, chat_template=CHATML, split_special_tokens=True)
    (example,) = examples([{"messages": TURNS}], ChatTemplate(load_tokenizer("hf")))
    assert example.targets.tolist().count(backend.token_to_id("<|im_end|>")) == 2


LINES = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
CALLING = [user("a"), assistant("", tool_calls=[CALL])]


@pytest.mark.parametrize(
    ("source", "row", "message"),
    [
        (kinds.TEMPLATE, {}, r"follows an answer with '\\n', .* never learn to stop"),
        (LINES.replace("messages", "messages[:1]"), {}, "nothing to learn"),
        (LINES, {"tools": TOOLS}, "row 1: the chat template leaves out the tools"),
        (LINES, {"messages": CALLING}, "leaves out the tool calls of message 2"),
        (LINES.replace("messages", "messages[-2:]"), {}, r"leaves out message 1 \(user\)"),
        (LINES.replace("m.content", "m.content[-3:]"), {}, "leaves out"),
        (
            LINES.replace("m.content", "m.content | replace('gh', '')"),
            {},
            r"leaves out a part of message 2 \(assistant\)",
        ),
        (
            "{{ tools[0] | tojson if tools }}" + LINES,
            {"tools": TOOLS * 2},
            r"leaves out the tools \(number 2\)",
        ),
        (
            "{{ documents | map(attribute='title') | join if documents }}" + LINES,
            {"documents": [{"title": "a", "text": "The tide is high."}]},
            "leaves out the documents",
        ),
        (
            FORGETS,
            {"messages": [user("a"), assistant("<think>one</think>b", reasoning="two")]},
            "leaves out the reasoning of message 2",
        ),
        (CALLS, {"messages": [user("a"), assistant("", tool_calls=[CALL] * 2)]}, "the tool calls"),
        ("{{ raise_exception('No.') }}", {}, "the chat template failed: No."),
        ("{% if %}", {}, "failed in line 1"),
        ("{{ messages.append(1) }}", {}, "unsafe"),
        ("{{ messages.__class__.__mro__ }}", {}, "unsafe"),
        (LINES, {"messages": [user([{"type": "image_url"}])]}, "'image_url', which is not text"),
        (LINES, {"messages": [user("a"), assistant("b", weight=0.5)]}, "weight is 0.5"),
        (LINES, {"messages": [assistant("", tool_calls=[{}])]}, "lacks its function's name"),
        (LINES, {"tools": "[oops"}, '"tools" is not valid JSON'),
        (LINES, {"messages": [user("a"), assistant("")]}, "rows has nothing to learn"),
    ],
)
def test_what_cannot_be_learnt_is_refused_with_the_reason(source, row, message):
    with pytest.raises(InputError, match=message):
        examples([{"messages": TURNS} | row], with_template(source))


def test_a_template_may_be_a_file_beside_the_tokenizer():
    kinds.save(kinds.byte_level())
    Path("hf/chat_template.jinja").write_text(LINES + "\n")
    (text,) = marked({"messages": TURNS[:2]}, ChatTemplate(load_tokenizer("hf")))
    assert text == f"user: Tide in Oban?{END}[assistant: High.\n{END}]"
