"""Each form of preference gives the same pair."""

import pytest

from fleetx import InputError
from fleetx.data.finetuning.preferences import PreferenceEncoder
from tests.chats import (
    END,
    assistant,
    examples,
    marked,
    user,
)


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
    assert marked(row, kind=PreferenceEncoder) == [f"user: a\nassistant:[ {x}{END}]" for x in "bc"]


def test_plain_preferences_share_their_prefix_and_useless_ones_are_counted(logged):
    expected = [f"The sky is[ {x}{END}]" for x in ("blue", "black")]
    implicit = {"chosen": "The sky is blue", "rejected": "The sky is green"}
    assert marked(implicit, kind=PreferenceEncoder)[0] == expected[0]
    explicit = {"prompt": "The sky is", "chosen": " blue", "rejected": " black"}
    assert marked(explicit, kind=PreferenceEncoder) == expected
    rows = [explicit, explicit | {"rejected": " blue"}, explicit | {"chosen": None}]
    assert len(examples(rows, kind=PreferenceEncoder)) == 2
    assert "1 have two equal answers, and are skipped; 1 have an empty answer" in logged.text
    with pytest.raises(InputError, match="row 1: the chats must share a prompt"):
        examples(
            [{x: [user(x), assistant("a")] for x in ("chosen", "rejected")}], kind=PreferenceEncoder
        )


def test_a_preference_loses_no_part_of_its_prompt():
    sides = {side: [user("b"), assistant(side)] for side in ("chosen", "rejected")}
    (text, _) = marked(
        {"prompt": [{"role": "system", "content": "a"}], **sides}, kind=PreferenceEncoder
    )
    assert text == f"system: a\nuser: b\nassistant:[ chosen{END}]"
    with pytest.raises(InputError, match="the answers share no beginning; name the prompt's field"):
        examples([{"asked": "2+2?", "chosen": "Four", "rejected": "Five"}], kind=PreferenceEncoder)
