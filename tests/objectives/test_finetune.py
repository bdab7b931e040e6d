import codecs
import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import fleetx
from fleetx.data.finetuning.glue import TASKS
from fleetx.data.finetuning.metrics import METRICS
from tests.finetuning import BASE, CLASSIFY, NO_DROPOUT, ROWS, evaluate, prepare, write_csv
from tests.helpers import assert_same_bits, column, records, saved_steps, tensors, train
from tests.peers import END

REGRESS = [*CLASSIFY, "Data.Train.dataset.label_field=score"]
PAIRS = "Data.Train.dataset.text_pair_field=more"


@pytest.fixture(autouse=True)
def files():
    prepare()


def their_classifier(out):
    fleetx.convert(out, f"{out}-hf", "hf")
    return transformers.AutoModelForSequenceClassification.from_pretrained(f"{out}-hf").eval()


def their_outputs(model, texts):
    """One at a time, so without padding."""
    hidden = [model.transformer(torch.tensor([text])).last_hidden_state[0, -1] for text in texts]
    return model.score(torch.stack(hidden))


def predictions(name="out/predictions.csv", **format):
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, **format))


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("loss", ["CrossEntropyLoss", "MSELoss", "L1Loss"])
def test_an_epoch_matches_transformers(loss):
    task = CLASSIFY if loss == "CrossEntropyLoss" else REGRESS
    run = [*task, PAIRS, NO_DROPOUT, f"Model.loss.train.name={loss}", "Optimizer.name=SGD"]
    run += ["Data.Train.sampler.shuffle=false", "Optimizer.weight_decay=0"]
    train(*run, "Engine.max_steps=0", out="start")
    train(*run, "Global.micro_batch_size=2", "Optimizer.lr.learning_rate=0.1")

    model, expected = their_classifier("start"), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for rows in (ROWS[n : n + 4] for n in range(0, len(ROWS), 4)):
        pairs = [[*row["text"].encode(), END, *row["more"].encode()] for row in rows]
        outputs = their_outputs(model, pairs)
        if task is CLASSIFY:
            targets = torch.tensor([model.config.label2id[row["label"]] for row in rows])
        else:
            targets = torch.tensor([[row["score"]] for row in rows])
        value = getattr(torch.nn, loss)()(outputs, targets)
        optimizer.zero_grad()
        value.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        expected.append((value.item(), norm.item()))
    np.testing.assert_allclose(np.c_[column("loss"), column("grad_norm")], expected, rtol=1e-4)


def test_the_test_pass_names_the_labels_and_keeps_text_as_text():
    texts = ["cat", "=1+1", "a\tb", 'a, "b"\nc', "-5", "007", "1/2", "é 3"]
    write_csv("new.csv", [{"text": text} for text in texts])
    outcome = train(*CLASSIFY, "Data.Test.dataset.input_dir=new.csv")
    model, found = their_classifier("out"), predictions()
    shares = their_outputs(model, [[*text.encode()] for text in texts]).softmax(1).detach()
    assert [row["prediction"] for row in found] == ["xyz"[n] for n in shares.argmax(1)]
    assert [float(row["probability"]) for row in found] == pytest.approx(shares.amax(1), abs=1e-4)
    kept = ["cat", "'=1+1", *texts[2:4], "'-5", "'007", "'1/2", "é 3"]
    assert [row["text"] for row in found] == kept
    assert Path("out/predictions.csv").read_bytes().startswith(codecs.BOM_UTF8)
    assert records(split="test") == [{"split": "test", "step": 6, "loss": None}]

    guesses = their_outputs(model, [[*row["text"].encode()] for row in ROWS]).argmax(1)
    accuracy = np.mean([row["label"] == "xyz"[n] for row, n in zip(ROWS, guesses, strict=True)])
    assert outcome.metrics["eval"] == {"accuracy": accuracy}
    for size in (1, 7):
        results = evaluate(*CLASSIFY, f"Data.Eval.sampler.batch_size={size}", "Engine.eval_iters=1")
        loss = pytest.approx(outcome.losses["eval"], rel=1e-5)
        assert results == {"loss": loss, "accuracy": accuracy, "examples": 22}
        assert json.loads(Path("out/eval.json").read_text()) == results


def test_the_best_checkpoint_is_by_the_metric_and_survives_a_resume(monkeypatch):
    run = [*CLASSIFY, "Engine.save_load.keep_last=1", "Model.metric.eval.name=Mcc"]
    values = iter([0.95, 0.2, 0.9, float("nan"), 0.5])  # step 0 has no checkpoint
    metrics = "fleetx.objectives.classify.Classify.metrics"
    monkeypatch.setattr(metrics, lambda *_: {"mcc": next(values)})
    train(*run, "Engine.num_train_epochs=3")
    outcome = train(*run, "Engine.num_train_epochs=4")
    assert column("mcc", split="eval") == [0.95, 0.2, 0.9, None, 0.5]
    assert column("loss", split="eval")[-1] < column("loss", split="eval")[2]
    assert (saved_steps(), outcome.best_checkpoint.name) == ([12, 24], "step_00000012")


def test_it_learns_and_resumes_to_the_same_bits():
    run = [*CLASSIFY, "Model.metric.train.name=AccuracyAndF1", "Engine.num_train_epochs=12"]
    run += ["Engine={eval_freq: 12, logging_freq: 6, save_load: {save_epoch: -1}}"]
    assert train(*run, "Optimizer.lr.learning_rate=0.01").metrics["eval"]["f1"] == 1
    assert column("accuracy")[0] < 0.7 < column("accuracy")[-1]
    for steps in (3, 8):
        train(*run, f"Engine.max_steps={steps}", out="parts")
    train(*run, "Engine.max_steps=8", out="whole")
    assert_same_bits(tensors("parts"), tensors("whole"))


@pytest.mark.parametrize("to", ["fleetx", "hf", "paddlenlp", "pdparams"])
def test_a_classifier_survives_conversion(to):
    expected = train(*CLASSIFY).losses["eval"]
    fleetx.convert("out", "converted", to)
    results = evaluate(*CLASSIFY, "Model.pretrained=converted", out="other")
    assert results["loss"] == pytest.approx(expected, rel=1e-6)


def test_a_head_for_other_classes_is_replaced(logged):
    train(*CLASSIFY)
    train(*REGRESS, "Model.pretrained=out", "Engine.max_steps=0", out="next")
    assert tensors("next")["score.weight"].shape == (24, 1)
    assert "a new one is trained" in logged.text


def test_a_split_of_a_sorted_table_is_mixed_and_disjoint():
    write_csv("rows.csv", [{"text": str(n), "label": n // 50} for n in range(100)])
    train(*CLASSIFY, "Data.Train.dataset.split=[70, 10, 20]", "Engine.max_steps=1")
    assert len(predictions()) == 20
    assert {row["label"] for row in predictions()} == {"0", "1"}
    assert column("epoch") == [4 / 70]


def test_the_metrics_follow_their_formulas():
    guesses, truth = np.eye(2)[[1, 1, 1, 0, 0, 0, 0, 1]], np.array([1, 1, 0, 1, 1, 0, 0, 1.0])
    expected = {"accuracy": 5 / 8, "precision": 3 / 4, "recall": 3 / 5, "f1": 2 / 3}
    assert METRICS["AccuracyAndF1"].of(guesses, truth) == pytest.approx(
        expected | {"accuracy_and_f1": 31 / 48}
    )
    assert METRICS["Mcc"].of(guesses, truth) == {"mcc": pytest.approx(4 / 240**0.5)}
    assert METRICS["Mcc"].of(np.zeros((8, 2)), truth) == {"mcc": 0}
    assert np.isnan(METRICS["Accuracy"].of(np.full((8, 2), np.nan), truth)["accuracy"])
    found = METRICS["PearsonAndSpearman"].of(np.c_[[0.0, 0, 3]], np.array([1.0, 2, 6]))
    pearson, spearman = 9 / 84**0.5, 0.75**0.5
    assert list(found.values()) == pytest.approx([pearson, spearman, (pearson + spearman) / 2])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("Model.num_classes=2", "num_classes is 2, but TableDataset has 3 classes"),
        ("Model.labels=[x, y]", r"rows.csv:4: the label is 'z', but should be x or y"),
        ("Model.labels=[x, X]", "two or more different names"),
        ("Model.num_classes=1", "rows.csv:2: the label is 'x', but should be a number"),
        ("Model.metric.eval.name=PearsonAndSpearman", "classification takes Accuracy"),
        ("Data.Train.dataset.label_field=mood", "no header names the columns text and mood"),
        ("Data.Train.dataset.label_field=more", "rows.csv:2: the more is blank"),
        ("Data.Train.dataset.max_seq_len= Data.Train.dataset.max_length=99", "max_length is 99"),
        ("Data.Train.dataset.max_examples=1", "every training label is 'x'"),
        ("Data.Train.dataset={name: RTE, split: [1, 1, 0]}", "RTE takes a file's name"),
        ("Data.Eval.dataset.name=RTE", "is RTE, but Data.Train has TableDataset"),
        (
            "Data.Train.dataset.name=GPTDataset Model.module=GPTFinetuneModule",
            "needs sft, dpo, grpo, distill or classify",
        ),
        ("Data.Train.dataset.name=GPTDataset Model.num_classes=2", "is for classifiers"),
    ],
)
def test_bad_input_is_named(override, message):
    with pytest.raises(fleetx.InputError, match=message):
        train(*CLASSIFY, *(override.split(" ") if "[" not in override else [override]))


def test_a_missing_value_does_not_make_classes_of_a_regression():
    write_csv("rows.csv", [*ROWS, ROWS[0] | {"score": "NA"}])
    with pytest.raises(
        fleetx.InputError, match=r"rows\.csv:24: the label is 'NA', but should be a"
    ):
        train(*REGRESS)


def test_a_folder_of_tables_is_read_as_one():
    Path("parts").mkdir()
    write_csv("parts/a.csv", ROWS[:9])
    write_csv("parts/b.csv", ROWS[9:])
    Path("parts/README.md").write_text("Not a table.")
    train(*CLASSIFY, "Data.Train.dataset.input_dir=parts")
    train(*CLASSIFY, out="whole")
    assert_same_bits(tensors(), tensors("whole"))


def test_a_language_model_is_not_scored_as_a_classifier():
    with pytest.raises(fleetx.InputError, match="hf has no classifier's head"):
        evaluate(*CLASSIFY)


def run_glue(name, root, *overrides):
    dataset = f"Data.Train.dataset={{name: {name}, input_dir: , root: '{root}', max_length: 8}}"
    return train(*BASE, dataset, "Engine.max_steps=1", "Global.global_batch_size=512", *overrides)


@pytest.mark.parametrize(
    ("folder", "sizes", "metric"),
    [
        ("CoLA", (8551, 1043, 1063), "mcc"),
        ("SST-2", (67349, 872, 1821), "accuracy"),
        ("MRPC", (3667, 408, 1725), "f1"),
        ("STS-B", (5749, 1500, 1379), "spearman"),
        ("RTE", (2490, 277, 3000), "accuracy"),
        ("WNLI", (635, 71, 146), "accuracy"),
        ("QNLI", (5463, 5463), "accuracy"),
    ],
)
def test_glue_files_as_distributed(public_data, logged, folder, sizes, metric):
    only_dev = ["Data.Train.dataset.split=dev"] * (folder == "QNLI")
    outcome = run_glue(folder, public_data / "glue" / folder, *only_dev)
    assert metric in outcome.metrics["eval"]
    for split, size in zip(("train data ", "eval data  ", "test data  "), sizes, strict=False):
        assert f"{split} {size:,} examples" in logged.text
    if len(sizes) == 3:
        found = predictions("out/predictions.tsv", delimiter="\t")
        assert [row["index"] for row in found] == [str(n) for n in range(sizes[2])]
        labels = TASKS[folder.replace("-", "")].labels
        assert all(row["prediction"] in labels or float(row["prediction"]) for row in found)


def test_qqp_and_mnli(logged):
    Path("train.tsv").write_text(
        "id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate\n"
        '1\t1\t2\t"Why\tHow?\t0\n2\t3\t4\tcut in\ntwo\tWho?\t1\n3\t5\t6\tA?\tB?\t1\n'
    )
    assert "f1" in run_glue("QQP", ".", "Data.Eval.dataset.split=train").metrics["eval"]
    assert re.search(r"skipped 2 broken rows; the first is \S+:3: ", logged.text)
    with pytest.raises(fleetx.InputError, match=r"train\.tsv:3: "):  # or the indices would shift
        run_glue("QQP", ".", "Data.Test.dataset.split=train")
    Path("train.tsv").unlink()

    header, row = "index\tsentence1_parse\tsentence1\tsentence2\tgold_label\n", "0\t(S)\ta\tb\t{}\n"
    for name, count in (("train", 1), ("dev_matched", 2), ("dev_mismatched", 3)):
        rows = [row.format(label) for label in ("neutral", "-", *["contradiction"] * count)]
        Path(f"{name}.tsv").write_text(header + "".join(rows))
    run_glue("MNLI", ".", "Engine.save_load.output_dir=a")
    assert "3 examples, 9 tokens, from dev_matched.tsv" in logged.text
    assert "dev_matched.tsv: not using 1 row whose labellers did not agree" in logged.text
    run_glue("MNLI", ".", "Engine.save_load.output_dir=b", "Data.Eval.dataset.split=dev_mismatched")
    assert "4 examples, 12 tokens, from dev_mismatched.tsv" in logged.text
    with pytest.raises(fleetx.InputError, match=r"no dev\.tsv; dataset\.split may be dev_matched"):
        run_glue("MNLI", ".", "Data.Eval.dataset.split=dev")
