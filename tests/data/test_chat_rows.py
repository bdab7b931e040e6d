"""Each form of row, and which of its parts are learnt, skipped or unused."""

import json

import pytest

from tests.chats import (
    CHATML,
    END,
    TURNS,
    assistant,
    examples,
    marked,
    user,
    with_template,
)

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


def test_a_field_is_used_if_it_changes_the_text(logged):
    source = CHATML.replace("m.role }}", "m.role }}{{ m.name }}{# id, source #}")
    messages = [user("a") | {"name": "Ann", "id": 1}, assistant("b", source="c")]
    examples([{"messages": messages}], with_template(source, "<|im_end|>"))
    assert "these fields are not used: a message's id, a message's source\n" in logged.text


def test_messages_after_the_last_answer_are_counted(logged):
    examples([{"messages": TURNS}, {"messages": [*TURNS, user("a"), user("b")]}])
    assert "of 2 rows, 1 have messages after the last answer, which are left out" in logged.text
