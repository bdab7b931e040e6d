import csv
import json
from pathlib import Path

import pyarrow
import pytest
import torch
from pyarrow import parquet
from transformers import AutoModelForSequenceClassification

import fleetx
from fleetx.cli import main
from tests.data_files import write_records
from tests.finetuning import CLASSIFY, prepare
from tests.helpers import SMALL, small_config, train

RUN = ["-c", str(SMALL), "-o", *CLASSIFY, "Engine.save_load.output_dir=out"]
NEW = [
    {"id": "007", "Text": "a grey owl\t!", "price": "-2.5", "prediction": "=1+1"},
    {"id": "8", "Text": "", "price": "2024-05-01", "prediction": ""},
    {"id": "9", "Text": "é,\ncat", "price": "", "prediction": "mine"},
]


@pytest.fixture(autouse=True)
def classifier():
    prepare()
    write_records("new.csv", NEW)
    train(*CLASSIFY, "Data.Test.dataset.input_dir=new.csv")


def table(name):
    with Path(name).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_every_row_and_column_comes_back_with_transformers_prediction(logged):
    fleetx.convert("out", "tuned", "hf")
    model, expected = AutoModelForSequenceClassification.from_pretrained("tuned"), []
    for row in NEW:
        result = {"prediction.1": None, "probability": None}
        if row["Text"]:
            shares = model(torch.tensor([[*row["Text"].encode()]])).logits[0].softmax(0)
            probability = pytest.approx(shares.max().item(), abs=1e-4)
            result = {"prediction.1": "xyz"[shares.argmax()], "probability": probability}
        expected.append(row | result)
    Path("rows.csv").unlink()  # the training data is not needed
    for name in ("a.jsonl", "a.parquet", "a.csv"):
        assert main(["predict", "new.csv", "--output", name, *RUN]) == 0
    assert [json.loads(line) for line in Path("a.jsonl").read_bytes().splitlines()] == expected
    assert parquet.read_table("a.parquet").to_pylist() == expected
    for rows in table("a.csv"), table("out/predictions.csv"):
        assert [(x["id"], x["price"]) for x in rows] == [(x["id"], x["price"]) for x in NEW]
        assert "'=1+1" in rows[0].values()
    assert "no prediction, in 1 row; the first is new.csv:3" in logged.text


def test_odd_values_do_not_cost_the_predictions():
    rows = {"text": ["a"], "id": pyarrow.array([2**63], "uint64"), "size": [float("nan")]}
    parquet.write_table(pyarrow.table(rows), "odd.parquet")
    for name in ("a.jsonl", "a.parquet"):
        assert main(["predict", "odd.parquet", "--output", name, *RUN]) == 0
    assert parquet.read_table("a.parquet")["id"].to_pylist() == [str(2**63)]
    assert json.loads(Path("a.jsonl").read_text())["size"] is None


def test_rows_and_types_carry_over_from_batch_to_batch(monkeypatch):
    rows = [{"text": "a" * n, "size": n, "mixed": n} for n in range(1, 12)]
    rows[-1] |= {"size": 0.5, "mixed": "x", "late": "yes"}
    write_records("many.jsonl", rows)
    assert main(["predict", "many.jsonl", "--output", "whole.jsonl", *RUN]) == 0
    monkeypatch.setattr("fleetx.evaluation.driver._BATCHES", 1)
    monkeypatch.setattr("fleetx.data.finetuning.predictions._PARQUET_ROWS", 3)
    assert main(["predict", "many.jsonl", "--output", "parts.parquet", *RUN]) == 0
    whole = [json.loads(line) for line in Path("whole.jsonl").read_text().splitlines()]
    expected = [row | {"mixed": str(row["mixed"])} for row in whole]
    assert parquet.read_table("parts.parquet").to_pylist() == expected
    assert [row["late"] for row in whole] == [None] * 10 + ["yes"]


def test_no_file_is_lost(capsys):
    Path("old.csv").write_text("mine")
    codes = [
        main(["predict", "new.csv", "--output", x, *RUN]) for x in ("new.csv", "a.xlsx", "old.csv")
    ]
    assert (codes, table("new.csv"), Path("old.1.csv").read_text()) == ([2, 2, 0], NEW, "mine")


def test_an_exported_classifier_reads_a_tables_text_field(capsys):
    fleetx.export(small_config(*CLASSIFY))
    assert main(["inference", "--prompt-file", "new.csv", "--json", *RUN]) == 0
    found = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [x["prompt"] for x in found] == [x["Text"] for x in NEW]
    expected = [float(x["probability"]) for x in table("out/predictions.csv")]
    assert [max(x["probabilities"].values()) for x in found] == pytest.approx(expected, abs=1e-4)


def test_a_test_label_of_minus_one_is_none():
    write_records("secret.csv", [{"text": "cat", "label": -1}, {"text": "dog", "label": "y"}])
    config = small_config(*CLASSIFY, "Data.Test.dataset.input_dir=secret.csv")
    write_records("one.csv", [{"text": "dog", "label": "y"}])
    known = fleetx.evaluate(small_config(*CLASSIFY, "Data.Test.dataset.input_dir=one.csv"))
    assert fleetx.evaluate(config)["test_loss"] == pytest.approx(known["test_loss"], abs=1e-6)
