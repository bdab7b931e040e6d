"""A row's answer is no part of its prompt, however the row comes in."""

import csv
import json
from pathlib import Path

import pytest
import transformers

import fleetx
from fleetx.cli import main
from fleetx.config.data_section import DatasetConfig
from fleetx.data.readers.prompts import read_prompts, split_answer
from tests.chats import CALL, assistant, prepare_chats, user
from tests.finetuning import write_lines
from tests.helpers import trained_config

SYSTEM = {"role": "system", "content": "s"}
ASKED, SAID, OTHER = user("sky?"), assistant("blue"), assistant("red")
EARLIER = [user("a"), assistant("b")]
SHAREGPT = [{"from": "human", "value": "sky?"}, {"from": "gpt", "value": "blue"}]
ROWS = [  # each with its prompt, and its reference
    ({"messages": [*EARLIER, ASKED, SAID]}, [*EARLIER, ASKED], "blue"),
    ({"messages": [*EARLIER, ASKED]}, [*EARLIER, ASKED], None),
    ({"messages": [ASKED], "response": "blue"}, [ASKED], "blue"),
    ({"messages": [ASKED, assistant("")]}, [ASKED], ""),
    (
        {"messages": [ASKED, assistant("", tool_calls=[CALL])]},
        [ASKED],
        json.dumps(CALL["function"]),
    ),
    ({"prompt": "sky?", "messages": [SYSTEM, ASKED, SAID]}, [SYSTEM, ASKED], "blue"),
    ({"conversations": SHAREGPT, "system": "s"}, [SYSTEM, ASKED], "blue"),
    ({"instruction": "sky?", "input": "up", "output": "blue"}, [user("sky?\n\nup")], "blue"),
    (
        {"instruction": "sky?", "response": "blue", "history": [["a", "b"]]},
        [*EARLIER, ASKED],
        "blue",
    ),
    ({"instruction": "sky?"}, [ASKED], None),
    ({"prompt": [ASKED], "completion": [SAID]}, [ASKED], "blue"),
    ({"prompt": "sky?", "completion": [SAID]}, [ASKED], "blue"),
    ({"prompt": [ASKED], "response": "blue"}, [ASKED], "blue"),
    ({"prompt": [ASKED, SAID]}, [ASKED], "blue"),
    ({"prompt": "sky?", "completion": " blue"}, "sky?", " blue"),
    ({"Prompt": "1+1=", "Response": 2}, "1+1=", "2"),
    ({"prompt": "sky?"}, "sky?", None),
    ({"text": "sky?"}, "sky?", None),
    ({"prompt": "sky?", "chosen": " blue", "rejected": " red"}, "sky?", " blue"),
    ({"chosen": "sky? blue", "rejected": "sky? red"}, "sky?", " blue"),
    ({"prompt": [ASKED], "chosen": [SAID], "rejected": [OTHER]}, [ASKED], "blue"),
    ({"chosen": [ASKED, SAID], "rejected": [ASKED, OTHER]}, [ASKED], "blue"),
    ({"prompt": "sky?", "chosen": [ASKED, SAID], "rejected": [ASKED, OTHER]}, [ASKED], "blue"),
    (
        {"system": "s", "question": "sky?", "chosen": "blue", "rejected": "red"},
        [SYSTEM, ASKED],
        "blue",
    ),
]


def parts(row, **fields):
    prompt, reference = split_answer(row, "row", DatasetConfig(**fields))
    return getattr(prompt, "messages", prompt), reference


@pytest.mark.parametrize(("row", "prompt", "reference"), ROWS)
def test_each_form_of_row_loses_its_answer_in_python_and_in_files(row, prompt, reference):
    write_lines("rows.jsonl", [row])
    with Path("rows.csv").open("w", newline="") as file:
        cells = [x if isinstance(x, str) else json.dumps(x) for x in row.values()]
        csv.writer(file).writerows([row.keys(), cells])
    for given in (row, *read_prompts("rows.jsonl"), *read_prompts("rows.csv")):
        assert parts(given) == (prompt, reference)


def test_the_configuration_names_other_fields():
    row, fields = {"q": "sky?", "a": "blue"}, {"prompt_field": "q", "response_field": "a"}
    write_lines("rows.jsonl", [row])
    (read,) = read_prompts("rows.jsonl", dataset=DatasetConfig(**fields))
    assert parts(row, **fields) == parts(read, **fields) == ("sky?", "blue")
    with pytest.raises(fleetx.InputError, match="prompt_field names another"):
        read_prompts("rows.jsonl")


@pytest.mark.parametrize("messages", [[], [SAID]])
def test_a_chat_needs_something_to_answer(messages):
    with pytest.raises(fleetx.InputError, match="row has no message to answer"):
        parts({"messages": messages})


def test_every_way_in_returns_the_answer_as_the_reference(capsys):
    prepare_chats()
    theirs = transformers.AutoTokenizer.from_pretrained("hf")
    rendered = theirs.apply_chat_template([ASKED], tokenize=False, add_generation_prompt=True)
    rows = [{"messages": [ASKED, SAID]}, {"prompt": "sky?", "completion": "blue"}]
    write_lines("rows.jsonl", rows)
    key = "Generation={max_dec_len: 2, temperature: 0}"
    found = fleetx.generate(config := trained_config("hf", key), rows)
    assert [(x.prompt, x.reference) for x in found] == [(rendered, "blue"), ("sky?", "blue")]
    model = fleetx.load_model(config)
    assert model.generate(rows) == found
    assert model.chat([ASKED, SAID]) == found[0]
    assert model.chat([ASKED]).token_ids == found[0].token_ids
    words = "generate", "-c", "gpt_base", "-o", "Model.pretrained=hf", key
    assert main([*words, "--prompt-file", "rows.jsonl", "--json"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [fleetx.Completion(**json.loads(line)) for line in lines] == found


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_no_control_character_is_printed(options, capsys):
    prepare_chats()
    text = "a\x1b[2J\x9b2J\x07"
    write_lines("rows.jsonl", [{"prompt": text, "completion": text}])
    words = "generate", "-c", "gpt_base", "-o", "Model.pretrained=hf", "--prompt-file", "rows.jsonl"
    assert main([*words, *options]) == 0
    assert not set(out := capsys.readouterr().out) & set("\x1b\x9b\x07")
    assert json.loads(out)["reference"] == text if options else "--- reference: a\ufffd[2J" in out
