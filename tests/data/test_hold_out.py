"""`dataset.hold_out`: validation rows for a set that names none, however small it is."""

from pathlib import Path

import pytest

from fleetx import InputError
from fleetx.distributed.mesh import Layout
from fleetx.objectives import module_class
from tests.finetuning import write_lines
from tests.helpers import small_config


def row(n, **more):
    return {"prompt": f"{n}?", "response": f"{n}!", "text": f"{n}", "label": "ab"[n % 2]} | more


def splits(*overrides, name="InstructionDataset", source="a.jsonl"):
    """The texts of the training and of the validation examples."""
    keys = f"{{name: {name}, input_dir: {source}, hold_out: 0.1, pack: false}}"
    config = small_config(f"Data.Train.dataset={keys}", *overrides)
    module = module_class(config)(config, Layout())
    assert module.build_data("test") is None
    return [
        [bytes(x.examples.at(n).tokens.tolist()).decode() for n in range(len(x))] if x else []
        for x in map(module.build_data, ("train", "eval"))
    ]


@pytest.mark.parametrize(("count", "held_out"), [(1, 0), (9, 0), (10, 1), (47, 5), (10_100, 1000)])
def test_each_row_is_in_one_split(count, held_out):
    write_lines("a.jsonl", map(row, range(count)))
    trained, scored = splits()
    assert len(scored) == held_out
    assert sorted(trained + scored) == sorted(f"{n}?{n}!" for n in range(count))


def test_other_validation_data_goes_first():
    write_lines("a.jsonl", map(row, range(20)))
    write_lines("b.jsonl", map(row, range(20, 23)))
    assert [*map(len, splits())] == [18, 2]
    assert [*map(len, splits("Data.Eval.dataset.input_dir=b.jsonl"))] == [20, 3]
    assert [*map(len, splits("Data.Train.dataset.split=[3, 1, 0]"))] == [15, 5]


def test_a_folders_validation_files_serve_and_its_test_files_do_not():
    Path("in").mkdir()
    write_lines("in/train.jsonl", map(row, range(20)))
    write_lines("in/test.jsonl", map(row, range(20, 24)))
    assert [*map(len, splits(source="in"))] == [18, 2]
    write_lines("in/validation.jsonl", [row(30)])
    trained, scored = splits(source="in")
    assert (len(trained), scored) == (20, ["30?30!"])


def with_the_held_out_row(**fields):
    write_lines("a.jsonl", map(row, range(10)))
    (held_out,) = splits(name="TableDataset")[1]
    write_lines("a.jsonl", [row(n, **fields) if str(n) == held_out else row(n) for n in range(10)])


def test_a_held_out_row_may_be_alone_in_its_class():
    with_the_held_out_row(label="c")
    assert [*map(len, splits(name="TableDataset"))] == [9, 1]


@pytest.mark.parametrize(
    "fields", [{"response": ""}, {"prompt": "long " * 99}], ids=["empty", "cut"]
)
def test_a_held_out_row_that_gives_nothing_stops_no_run(fields, logged):
    with_the_held_out_row(**fields)
    assert [*map(len, splits())] == [9, 0]
    assert "there is no validation" in logged.text


def test_a_malformed_held_out_row_is_refused():
    with_the_held_out_row(response=5)
    with pytest.raises(InputError, match='"response" holds int'):
        splits()
