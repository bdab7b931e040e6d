"""From rows to tokens and targets, against transformers' chat templates."""

import json
from pathlib import Path

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from fleetx import InputError
from fleetx.data.finetuning.instructions import SftExamples
from fleetx.data.finetuning.preferences import Preferences
from fleetx.data.tokenizers.chat_template import ChatTemplate
from fleetx.data.tokenizers.library import ByteTokenizer
from fleetx.data.tokenizers.loading import load_tokenizer
from fleetx.inference.completions import EncodedPrompt
from tests import tokenizer_kinds as kinds
from tests.chats import CALL, CHATML, PLAIN, TOOLS, assistant, examples, user

SMOLLM2, GRANITE = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
)
TURNS = [user("Tide in Oban?"), assistant("High.\n"), user(" é 你"), assistant("Low  ")]
END = "<|endoftext|>"


def with_template(source, *special):
    return ChatTemplate(ByteTokenizer().with_template(source, special))


def marked(row, template=PLAIN, kind=SftExamples, **keys):
    """Each example's text, with its targets in brackets."""
    texts = []
    for example in examples([row], template, kind, **keys):
        tokens, text = [*example.tokens, example.targets[-1]], ""
        for place, token in enumerate(tokens):
            piece = template.tokenizer.bytes_of(int(token)).decode("latin-1")
            text += f"[{piece}]" if place - 1 in example.scored else piece
        texts.append(text.replace("][", "").encode("latin-1").decode())
    return texts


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


PARTS = [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user("Hi"), assistant("Hello")]},
        {"Messages": [{"Role": "User", "Content": PARTS}, assistant("Hello"), user("unanswered")]},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
        {"instruction": "Hi", "input": "", "output": "Hello"},
        {"messages": json.dumps([user("Hi"), assistant("Hello")])},
        {"prompt": [user("Hi")], "completion": "Hello"},
        {"prompt": [user("Hi")], "completion": [assistant("Hello")]},
    ],
)
def test_each_format_gives_the_same_chat(row):
    assert marked(row) == [f"user: Hi\nassistant:[ Hello{END}]"]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "a", "completion": "b"}, "a[b$]"),
        ({"prompt": "", "response": "b"}, "$[b$]"),
        (
            {
                "system": "s",
                "history": [["a", "b"]],
                "instruction": "c",
                "input": "d",
                "output": "e",
            },
            "system: s\nuser: a\nassistant:[ b$]user: c\n\nd\nassistant:[ e$]",
        ),
        (
            {
                "messages": [
                    user("a"),
                    assistant("b", weight=0),
                    user("c"),
                    assistant("d", weight=1),
                ]
            },
            "user: a\nassistant: b$user: c\nassistant:[ d$]",
        ),
        (
            {"prompt": [user("a"), assistant("b"), user("c")], "completion": [assistant("d")]},
            "user: a\nassistant: b$user: c\nassistant:[ d$]",
        ),
        (
            {
                "conversations": [
                    {"from": "function_call", "value": '{"name": "f", "arguments": {}}'}
                ]
            },
            'assistant: [<tool_call>{"name": "f", "arguments": {}}</tool_call>$]',
        ),
    ],
)
def test_only_what_the_assistant_is_to_learn_is_marked(row, expected):
    assert marked(row) == [expected.replace("$", END)]


def test_alpacas_input_also_joins_a_prompt_that_is_named_as_a_field():
    row = {"instruction": "Opposite?", "input": "hot", "output": "cold"}
    keys = {"prompt_field": "instruction", "response_field": "output"}
    assert marked(row, **keys) == [f"Opposite?\n\nhot[cold{END}]"]


def test_what_is_skipped_or_unused_is_named(logged):
    rows = [{"prompt": "a", "response": x, "id": 1} for x in (None, "", "b")]
    rows += [{"messages": [user("a"), assistant(None), user("b"), assistant(x)]} for x in ("", "c")]
    assert len(examples(rows)) == 2
    assert "2 have an empty response, and are skipped; 1 have only empty or masked" in logged.text
    assert "1 have an empty answer, which gets no loss" in logged.text
    assert "these fields are not used: id" in logged.text
    examples([{"messages": [user("a"), assistant("b", reasoning_content="c", weight=1)]}])
    assert "not used: a message's reasoning_content\n" in logged.text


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


def test_a_turn_that_the_template_rewrites_later_is_learnt_as_it_is_generated():
    forgets = CHATML.replace("m.content", "m.content if loop.last else m.content.split('|')[-1]")
    turns = [user("a"), assistant("hm|b"), user("c"), assistant("d"), user("e"), assistant("hm|f")]
    texts = marked({"messages": turns}, with_template(forgets, "<|im_start|>", "<|im_end|>"))
    assert [text.replace("<|im_start|>", "").replace("<|im_end|>", "$") for text in texts] == [
        "user\na$\nassistant\n[hm|b$]",
        "user\na$\nassistant\nb$\nuser\nc$\nassistant\n[d$]\nuser\ne$\nassistant\n[hm|f$]",
    ]


REASONER = (
    "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' and loop.last %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
# Keeps only what follows the reasoning, and prompts with its start
FORGETS = (
    "{% for m in messages %}{{ m.role }}:{{ m.content.split('</think>')[-1] + eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant:<think>\n{% endif %}"
)


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_reaches_the_template_under_any_of_its_names(field, logged):
    row = {"messages": [user("a"), assistant("b", **{field: "hm"})]}
    expected = f"user:a{END}assistant:[<think>hm</think>b{END}]"
    assert marked(row, with_template(REASONER)) == [expected]
    assert "not used" not in logged.text


@pytest.mark.parametrize(
    ("answer", "learnt"),
    [
        (assistant("<think>\nhm\n</think>\n\nb"), "hm\n</think>\n\nb"),
        (assistant("hm</think> b"), "hm</think> b"),
        (assistant("b", reasoning="hm"), "hm\n</think>\n\nb"),
        (assistant("42", reasoning="42"), "42\n</think>\n\n42"),
        (assistant("<think>42</think>42"), "42</think>42"),
        (assistant("b"), "\n</think>\n\nb"),
    ],
)
def test_the_generation_prompt_is_followed_by_the_whole_answer(answer, learnt, logged):
    expected = f"user:a{END}assistant:<think>\n[{learnt}{END}]"
    assert marked({"messages": [user("a"), answer]}, with_template(FORGETS)) == [expected]
    pair = {"prompt": [user("a")], "chosen": [answer], "rejected": [assistant("c")]}
    assert marked(pair, with_template(FORGETS), Preferences)[0] == expected
    assert "WARNING" not in logged.text


def test_reasoning_turns_thinking_on_unless_the_row_turns_it_off(logged):
    template = with_template(REASONER.replace("enable_thinking is false", "not enable_thinking"))
    row = {"messages": [user("a"), assistant("b", reasoning="hm")]}
    assert marked(row, template) == [f"user:a{END}assistant:[<think>hm</think>b{END}]"]
    assert "1 of 1 rows have reasoning, so they are rendered with enable_thinking" in logged.text
    assert marked({"messages": [user("a"), assistant("b")]}, template)[0].endswith(f">[b{END}]")
    with pytest.raises(InputError, match="message 2 has reasoning, but the chat template has that"):
        examples([row | {"chat_template_kwargs": {"enable_thinking": False}}], template)


def test_a_field_is_used_if_it_changes_the_text(logged):
    source = CHATML.replace("m.role }}", "m.role }}{{ m.name }}{# id, source #}")
    messages = [user("a") | {"name": "Ann", "id": 1}, assistant("b", source="c")]
    examples([{"messages": messages}], with_template(source, "<|im_end|>"))
    assert "these fields are not used: a message's id, a message's source\n" in logged.text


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


def test_the_token_that_opens_the_next_message_can_end_an_answer():
    source = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
    source += "{{ '<|assistant|>' if add_generation_prompt }}"
    template = with_template(source, "<|user|>", "<|assistant|>")
    row = {"messages": [user("a"), assistant("b"), user("c"), assistant("d")]}
    assert marked(row, template) == ["<|user|>a<|assistant|>[b<|user|>]c<|assistant|>[d<|user|>]"]
    assert template.tokenizer.special_tokens()["<|user|>"] in template.carried().end_ids


def test_messages_after_the_last_answer_are_counted(logged):
    examples([{"messages": TURNS}, {"messages": [*TURNS, user("a"), user("b")]}])
    assert "of 2 rows, 1 have messages after the last answer, which are left out" in logged.text


def test_a_text_that_spells_out_bos_gets_one():
    kinds.save(kinds.sentencepiece_like())
    template = ChatTemplate(load_tokenizer("hf"))
    (bos,) = template.tokenizer.prefix
    prompt = template.tokenizer.spelling(bos) + "the"
    found = examples([{"prompt": prompt, "completion": " cat"}], template)
    found += examples([{"prompt": prompt, "chosen": " a", "rejected": " b"}], template, Preferences)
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


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [user("a")], "chosen": [assistant("b")], "rejected": [assistant("c")]},
        {"chosen": [user("a"), assistant("b")], "rejected": [user("a"), assistant("c")]},
        {
            "prompt": "a",
            "chosen": [user("a"), assistant("b")],
            "rejected": [user("a"), assistant("c")],
        },
        {"prompt": [user("a")], "chosen": "b", "rejected": "c"},
        {"system": "", "question": "a", "chosen": "b", "rejected": "c"},
        {"instruction": "a", "input": "", "chosen": "b", "rejected": "c"},
        {"messages": [user("a"), assistant("b")], "chosen": "b", "rejected": "c"},
        {"conversations": [{"from": "human", "value": "a"}]}
        | {"chosen": {"from": "gpt", "value": "b"}, "rejected": {"from": "gpt", "value": "c"}},
    ],
)
def test_each_format_gives_the_same_preference(row):
    assert marked(row, kind=Preferences) == [f"user: a\nassistant:[ {x}{END}]" for x in "bc"]


def test_plain_preferences_share_their_prefix_and_useless_ones_are_counted(logged):
    expected = [f"The sky is[ {x}{END}]" for x in ("blue", "black")]
    implicit = {"chosen": "The sky is blue", "rejected": "The sky is green"}
    assert marked(implicit, kind=Preferences)[0] == expected[0]
    explicit = {"prompt": "The sky is", "chosen": " blue", "rejected": " black"}
    assert marked(explicit, kind=Preferences) == expected
    rows = [explicit, explicit | {"rejected": " blue"}, explicit | {"chosen": None}]
    assert len(examples(rows, kind=Preferences)) == 2
    assert "1 have two equal answers, and are skipped; 1 have an empty answer" in logged.text
    with pytest.raises(InputError, match="row 1: the chats must share a prompt"):
        examples([{x: [user(x), assistant("a")] for x in ("chosen", "rejected")}], kind=Preferences)


def test_a_preference_loses_no_part_of_its_prompt():
    sides = {side: [user("b"), assistant(side)] for side in ("chosen", "rejected")}
    (text, _) = marked({"prompt": [{"role": "system", "content": "a"}], **sides}, kind=Preferences)
    assert text == f"system: a\nuser: b\nassistant:[ chosen{END}]"
    with pytest.raises(InputError, match="the answers share no beginning; name the prompt's field"):
        examples([{"asked": "2+2?", "chosen": "Four", "rejected": "Five"}], kind=Preferences)


def test_a_template_may_be_a_file_beside_the_tokenizer():
    kinds.save(kinds.byte_level())
    Path("hf/chat_template.jinja").write_text(LINES + "\n")
    (text,) = marked({"messages": TURNS[:2]}, ChatTemplate(load_tokenizer("hf")))
    assert text == f"user: Tide in Oban?{END}[assistant: High.\n{END}]"
