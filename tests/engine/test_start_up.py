"""Bad and awkward input through a whole run, on one process and on two ranks."""

import json
from pathlib import Path

import numpy as np
import pytest

from fleetx import InputError
from tests.helpers import SMALL, TEXT, assert_same_bits, column, tensors, train

pytestmark = pytest.mark.usefixtures("any_ranks")
ONE_STEP, INPUT = "Engine.max_steps=1", "Data.Train.dataset.input_dir="


def write_documents(name, texts, **options):
    lines = (json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)
    Path(name).write_text("".join(lines), **{"encoding": "utf-8"} | options)


def test_an_exponent_is_a_number_in_a_file_and_after_o():
    Path("a.yaml").write_text(f"_base_: {SMALL}\nOptimizer: {{lr: {{learning_rate: 2e-5}}}}")
    train(ONE_STEP, config="a.yaml")
    train(ONE_STEP, "Optimizer.lr.learning_rate=2e-5", out="other")
    assert column("lr") == column("lr", "other") == [2e-5]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Engine:\n  max_stpes: 1", "a.yaml:2: unknown key"),
        ("Engine: {}\nEngine: {}", "a.yaml:2: Engine is given twice"),
        ("\n_base_: a.yaml", "a.yaml:2: _base_ forms a cycle"),
    ],
)
def test_a_wrong_configuration_names_its_line(content, message):
    Path("a.yaml").write_text(content)
    with pytest.raises(InputError, match=message):
        train(config="a.yaml")


def test_ten_documents_split_969_30_1_work_or_name_the_empty_split():
    write_documents("ten.jsonl", [TEXT] * 10)
    split = [ONE_STEP, f"{INPUT}ten.jsonl", "Data.Train.dataset.split=[969, 30, 1]"]
    assert train(*split).losses.keys() == {"train", "eval", "test"}
    write_documents("ten.jsonl", [TEXT[:200]] * 10)
    with pytest.raises(InputError, match=r"the test split of ten\.jsonl has \d tokens"):
        train(*split, "Data.Test.dataset.max_seq_len=16", out="short")


def test_a_file_from_windows_with_gaps_makes_the_clean_files_run():
    texts = [f"{n} 世界 🙂\nsecond line" for n in range(9)]
    write_documents("clean.jsonl", texts)
    write_documents(
        "größe 一.jsonl", [*texts[:4], "", *texts[4:]], encoding="utf-16", newline="\r\n"
    )
    with Path("größe 一.jsonl").open("a", encoding="utf-16-le") as file:
        file.write("\r\n")
    train(f"{INPUT}clean.jsonl")
    train(f"{INPUT}größe 一.jsonl", out="läuft 一")
    assert_same_bits(tensors("läuft 一"), tensors())


@pytest.mark.parametrize(
    ("content", "message"),
    [(b'{"text": "caf\x81"}', "a byte is not valid"), (b'{"body": "a"}', 'no field "text"')],
)
def test_a_bad_line_is_named(content, message):
    Path("a.jsonl").write_bytes(b'{"text": "a"}\n' + content)
    with pytest.raises(InputError, match=f"a.jsonl:2: {message}"):
        train(f"{INPUT}a.jsonl")


def test_ids_and_lengths_beyond_the_model_are_errors():
    np.save("a.npy", np.array([1] * 50 + [257] + [1] * 50))
    with pytest.raises(InputError, match="holds the token id 257"):
        train(f"{INPUT}a.npy")
    with pytest.raises(InputError, match="beyond the model's 16 positions"):
        train("Data.Train.dataset.max_seq_len=17")


def test_a_changed_text_is_tokenized_again():
    Path("other.txt").write_text(TEXT.upper())
    train(ONE_STEP, out="before")
    Path("text.txt").write_text(TEXT.upper())
    train(ONE_STEP)
    train(ONE_STEP, f"{INPUT}other.txt", out="other")
    assert column("loss", "before") != column("loss") == column("loss", "other")
