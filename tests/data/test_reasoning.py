"""Reasoning is learnt as it is generated, whatever the template does with it later."""

import pytest

from fleetx import InputError
from fleetx.data.finetuning.preferences import PreferenceEncoder
from tests.chats import (
    CHATML,
    END,
    FORGETS,
    assistant,
    examples,
    marked,
    user,
    with_template,
)

REASONER = (
    "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' and loop.last %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


def test_a_turn_that_the_template_rewrites_later_is_learnt_as_it_is_generated():
    forgets = CHATML.replace("m.content", "m.content if loop.last else m.content.split('|')[-1]")
    turns = [user("a"), assistant("hm|b"), user("c"), assistant("d"), user("e"), assistant("hm|f")]
    texts = marked({"messages": turns}, with_template(forgets, "<|im_start|>", "<|im_end|>"))
    assert [text.replace("<|im_start|>", "").replace("<|im_end|>", "$") for text in texts] == [
        "user\na$\nassistant\n[hm|b$]",
        "user\na$\nassistant\nb$\nuser\nc$\nassistant\n[d$]\nuser\ne$\nassistant\n[hm|f$]",
    ]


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
    assert marked(pair, with_template(FORGETS), PreferenceEncoder)[0] == expected
    assert "WARNING" not in logged.text


def test_reasoning_turns_thinking_on_unless_the_row_turns_it_off(logged):
    template = with_template(REASONER.replace("enable_thinking is false", "not enable_thinking"))
    row = {"messages": [user("a"), assistant("b", reasoning="hm")]}
    assert marked(row, template) == [f"user:a{END}assistant:[<think>hm</think>b{END}]"]
    assert "1 of 1 rows have reasoning, so they are rendered with enable_thinking" in logged.text
    assert marked({"messages": [user("a"), assistant("b")]}, template)[0].endswith(f">[b{END}]")
    with pytest.raises(InputError, match="message 2 has reasoning, but the chat template has that"):
        examples([row | {"chat_template_kwargs": {"enable_thinking": False}}], template)
