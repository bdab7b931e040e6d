"""Rows that are given to `fleetx.train` make the run that their file makes."""

import copy
import json
import shutil
import sys
from datetime import date
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fleetx
from fleetx import InputError
from fleetx.cli import main
from fleetx.data.given import as_path
from fleetx.data.readers.memory import Rows
from fleetx.data.readers.records import read_records
from tests.chats import CHATS, PAIRS, assistant, prepare_chats, user
from tests.finetuning import BASE, ROWS, write_lines
from tests.helpers import (
    ROOT,
    SMALL,
    TEXT,
    assert_same_bits,
    column,
    contents,
    small_config,
    tensors,
    train,
)
from tests.parallel.processes import start_ranks
from tests.rl import GRPO, PROMPTS

TEXTS = [{"text": line} for line in TEXT.splitlines()]
SFT = [*BASE, "Model.objective=sft"]
KINDS = {
    "list": list,
    "datasets": datasets.Dataset.from_list,
    "datasets as NumPy": lambda rows: datasets.Dataset.from_list(rows).with_format("numpy"),
    "pandas": lambda rows: pd.DataFrame(rows, index=range(len(rows), 0, -1)),
    "pandas from Arrow": lambda rows: pa.Table.from_pylist(rows).to_pandas(),
    "pandas on Arrow": lambda rows: pa.Table.from_pylist(rows).to_pandas(
        types_mapper=pd.ArrowDtype
    ),
    "Arrow": pa.Table.from_pylist,
}


def written(rows):
    return [json.loads(line) for line in Rows("data", rows).lines()]


def copies(out="out"):
    return sorted(Path(out).glob("rows/*.jsonl"))


@pytest.mark.parametrize(
    ("keys", "rows", "kind"),
    [
        (["Engine.max_steps=3"], TEXTS, "Arrow"),
        (SFT, CHATS, "list"),
        ([*BASE, "Model.objective=dpo"], PAIRS, "datasets"),
        ([*BASE, "Model.objective=classify"], ROWS, "pandas"),
        ([*GRPO, "Model.grpo.rewards=tests.rl.parity"], PROMPTS, "pandas from Arrow"),
    ],
    ids=["pretrain", "sft", "dpo", "classify", "grpo"],
)
def test_rows_make_the_run_of_their_file(keys, rows, kind):
    prepare_chats()
    write_lines("a.jsonl", first := rows[:12])
    write_lines("b.jsonl", second := rows[12:18])
    files = "Data.Train.dataset.input_dir=a.jsonl", "Data.Eval.dataset.input_dir=b.jsonl"
    train(*keys, *files, out="file")
    before, make = copy.deepcopy(rows), KINDS[kind]
    fleetx.train(small_config(*keys), data=make(first), eval_data=make(second))
    for split in "train", "eval":
        assert column("loss", split=split) == column("loss", "file", split) != []
    assert_same_bits(tensors(), tensors("file"))
    assert rows == before


@pytest.mark.parametrize("kind", KINDS)
def test_no_table_adds_arguments_to_a_tool_call(kind):
    def row(arguments):
        call = {"type": "function", "function": {"name": "tide", "arguments": arguments}}
        return {"messages": [user("Tide?"), assistant("", tool_calls=[call])], "tags": ["é", "你"]}

    rows = [row({"port": "Oban"}), row({"days": ["Monday"]})]
    for found, expected in zip(written(KINDS[kind](rows)), rows, strict=True):
        assert (found["messages"][1], found["tags"]) == (expected["messages"][1], expected["tags"])


def test_the_cells_of_a_frame():
    frame = pd.DataFrame(
        {
            "text": ["a", None],
            "count": pd.array([2**60 + 1, None], "Int64"),
            "score": np.array([0.5, np.nan], "float32"),
            "label": pd.Categorical(["x", None]),
            "day": pd.to_datetime(["2024-01-02", None]),
            "ids": [np.arange(2), np.arange(0)],
            7: [date(2024, 1, 2), b"bytes"],
        },
        index=pd.Index(["p", "q"], name="id"),
    )
    before = frame.copy()
    first = {"id": "p", "text": "a", "count": 2**60 + 1, "score": 0.5, "label": "x"}
    first |= {"day": "2024-01-02 00:00:00", "ids": [0, 1], "7": "2024-01-02"}
    second = dict.fromkeys(first) | {"id": "q", "ids": [], "7": "bytes"}
    assert written(frame) == written(frame.reset_index().to_dict("records")) == [first, second]
    pd.testing.assert_frame_equal(frame, before)


def test_a_data_set_keeps_its_order_its_columns_and_its_transform():
    rows = datasets.Dataset.from_list(ROWS).select([4, 1])
    assert written(rows) == [ROWS[4], ROWS[1]]
    assert written(rows.with_format("torch", ["score"])) == [{"score": 1.0}, {"score": -0.5}]
    shouted = rows.with_transform(lambda batch: {"text": [x.upper() for x in batch["text"]]})
    assert written(shouted) == [{"text": "DOG"}, {"text": "HORSE!"}]
    assert rows.format["type"] is None


CELLS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda cells: st.lists(cells, max_size=3) | st.dictionaries(st.text(), cells, max_size=3),
    max_leaves=5,
)


@given(st.lists(st.fixed_dictionaries({"text": st.text(), "more": CELLS}), min_size=1, max_size=3))
def test_the_readers_get_back_what_was_given(tmp_path_factory, rows):
    with as_path("data", rows, tmp_path_factory.getbasetemp()) as path:
        assert [row for _, row in read_records(Path(path), ["text"])] == rows


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (datasets.DatasetDict(train=[], test=[]), r"data\['train'\] or data\['test'\]"),
        (datasets.Dataset.from_list(TEXTS).to_iterable_dataset(), r"list\(data.take\(N\)\)"),
        ((row for row in TEXTS), r"pass list\(data\)"),
        (["a", "b"], r'row 1 \(data\[0\]\) is of the type str.*\[{"text": x} for x in data\]'),
        ([[user("a")]], r'{"messages": x}'),
        ({"text": ["a", "b"]}, r"pyarrow.table\(data\)"),
        (pd.Series(["a"]), "to_frame"),
        (pa.chunked_array([["a"]]), "of the type ChunkedArray, but should be a list of dicts"),
        (7, "of the type int"),
        ([], "data has no rows"),
        (pd.DataFrame({"text": []}), "data has no rows"),
        ("", "data is an empty path"),
        ([*TEXTS, {"text": {1}}], r"row 121 \(data\[120\]\): the field 'text' .*holds a set"),
        ([*TEXTS, {"text": b"\xff"}], r"row 121 \(data\[120\]\): the field 'text'"),
        ([*TEXTS, {"words": "a"}], r'^row 121 \(data\[120\]\): no field "text" among words'),
        (pd.DataFrame({"text": ["a", 3]}), r"^row 2 \(data.iloc\[1\]\): .* holds int, not text"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_rows_behind(data, message):
    with pytest.raises(InputError, match=message):
        fleetx.train(small_config(), data=data)
    assert copies() == []


def test_a_run_resumes_from_its_rows_and_notices_others(capsys):
    prepare_chats()
    keys = {"_base_": "sft", "Model": {"pretrained": "hf"}, "Engine": {"logging_freq": 1}}
    rows = {"data": CHATS[:12], "eval_data": CHATS[12:]}
    fleetx.train(keys, **rows)
    Path("output/sft").rename("whole")

    def stop(event):
        if event.kind == "train":
            event.stop()

    assert [fleetx.train(keys, [stop], **rows).step for _ in range(2)] == [1, 2]
    before = contents("output/sft/rows")
    with pytest.raises(InputError, match="Its data has changed"):
        fleetx.train(keys, data=CHATS[1:13], eval_data=CHATS[13:])
    with pytest.raises(InputError, match=r"^row 2 \(eval_data\[1\]\): "):
        fleetx.train(keys, data=CHATS[:12], eval_data=[CHATS[12], {"messages": 1}])
    assert contents("output/sft/rows") == before

    assert main(["train", "-c", "output/sft/config.yaml"]) == 0
    assert column("loss", "output/sft") == column("loss", "whole")
    assert_same_bits(tensors("output/sft"), tensors("whole"))
    loss = pytest.approx(column("loss", "whole", "eval")[-1], rel=1e-5)
    assert fleetx.evaluate("output/sft")["loss"] == loss
    Path("output").rename("moved")
    assert fleetx.evaluate("moved/sft")["loss"] == loss
    shutil.rmtree("moved/sft/rows")
    assert fleetx.evaluate("moved/sft", CHATS[12:])["loss"] == loss
    assert fleetx.load_model("moved/sft").chat([user("1 green")], max_dec_len=2).token_ids


def test_an_edited_copy_does_not_pass_for_the_rows():
    fleetx.train(small_config("Engine.max_steps=1"), data=TEXTS)
    (path,) = copies()
    write_lines(path, TEXTS[::-1])
    assert fleetx.train(small_config("Engine.max_steps=2"), data=TEXTS).step == 2
    assert [row for _, row in read_records(path, ["text"])] == TEXTS


def test_sections_that_shared_the_old_input_share_the_new_one():
    keys = ["Data.Train.dataset.split=[2, 1, 1]", "Data.Eval.sampler.batch_size=2"]
    keys += ["Data.Test.sampler.batch_size=2", "Engine.max_steps=1"]
    write_lines("a.jsonl", TEXTS[:80])
    write_lines("b.jsonl", TEXTS[80:])
    files = "Data.Train.dataset.input_dir=a.jsonl", "Data.Eval.dataset.input_dir=b.jsonl"
    expected = train(*keys, *files, out="file").losses
    found = fleetx.train(small_config(*keys), data=TEXTS[:80], eval_data=Path("b.jsonl")).losses
    assert found == expected and len(found) == 3


PROGRAM = f"""
import os, fleetx
TEXTS, config = {TEXTS}, fleetx.load_config("{SMALL}", ["Engine.save_load.output_dir=out"])
try:
    fleetx.train(config, data=TEXTS[int(os.environ["PADDLE_TRAINER_ID"]) :: 2])
except fleetx.InputError as error:
    print(error)
fleetx.train(config, data=TEXTS)
"""


@pytest.mark.layouts
def test_ranks_need_the_same_rows_and_make_the_same_run(started, monkeypatch, capfd):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    started += start_ranks(2, [sys.executable, "-c", PROGRAM])
    assert [rank.wait(200) for rank in started] == [0, 0]
    assert capfd.readouterr().out.count("Each rank needs all rows of data") == 2
    fleetx.train(small_config(out="one"), data=TEXTS)
    assert column("loss") == pytest.approx(column("loss", "one"), rel=1e-5)
