"""fleetx changes and deletes only what its run wrote."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

import fleetx
from fleetx import InputError
from fleetx.cli import main
from tests.finetuning import CLASSIFY, ROWS, evaluate, prepare, write_csv
from tests.helpers import (
    SMALL,
    TEXT,
    assert_same_bits,
    column,
    command,
    contents,
    environment,
    saved_steps,
    small_config,
    tensors,
    train,
)
from tests.parallel.processes import wait_until

PRUNES = "Engine.save_load={save_steps: 1, keep_last: 1}"


def write(name, text="mine"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.yaml", f"_base_: {SMALL}"),
        ("metrics.jsonl", '{"split": "train", "step": 1, "loss": 2.0}\n'),
        ("train.log", "epoch 1\n"),
        ("curves.png", "Matplotlib"),
        ("checkpoints/step_00000002/model.pt", "weights"),
    ],
)
@pytest.mark.usefixtures("any_ranks")
def test_a_folder_in_which_another_file_would_be_overwritten_is_refused(name, text):
    write(name, text)
    with pytest.raises(InputError, match=f"would overwrite {name.removesuffix('/model.pt')},"):
        train(out=".", config=name if name == "config.yaml" else SMALL)
    assert Path(name).read_text() == text


def test_a_hidden_mark_that_outlives_its_run_gives_no_right():
    train()
    for path in Path("out").glob("[!.]*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    write("out/metrics.jsonl")
    with pytest.raises(InputError, match=r"would overwrite out/metrics\.jsonl"):
        train()


@pytest.mark.usefixtures("any_ranks")
def test_other_files_among_the_runs_stay(logged):
    theirs = ["step_5/model.pt", "step_900/model.pt", ".mine.partial/x", "step_00000099.txt"]
    names = ["visualdl/vdlrecords.1.log", "notes.txt", *(f"checkpoints/{x}" for x in theirs)]
    for name in names:
        write(f"out/{name}")
    train(PRUNES, "Engine.max_steps=3")
    write("out/checkpoints/step_00000003/hf/config.json")
    train("Global.seed=1", "Engine.max_steps=1", out="other")
    shutil.copytree("other/checkpoints", "out/checkpoints", dirs_exist_ok=True)
    shutil.copytree("out/checkpoints/step_00000003", "archive", ignore=lambda *_: ["hf"])
    Path("out/checkpoints/step_00000002").symlink_to("../../archive")
    before = contents("out/checkpoints") | contents("archive")
    train(PRUNES)
    assert {Path("out", name).read_text() for name in names} == {"mine"}
    assert before.items() <= (contents("out/checkpoints") | contents("archive")).items()
    assert not Path("out/checkpoints/step_00000004").exists()
    for reason in ("another run wrote it", "it is a link", "it holds hf, which fleetx did not"):
        assert logged.text.count(f"is not pruned, since {reason}") == 1


@pytest.mark.usefixtures("any_ranks")
def test_a_finished_run_keeps_its_record_and_shows_the_difference(logged):
    train()
    before = contents("out", but=("train.log", ".fleetx-job", "vdlrecords.fleetx.log"))
    train("Optimizer.lr.learning_rate=0.5")
    assert contents("out", but=("train.log", ".fleetx-job", "vdlrecords.fleetx.log")) == before
    assert "Optimizer.lr.learning_rate: was 0.003, is now 0.5" in logged.text
    assert "step 6 is already done" in logged.text


def test_earlier_settings_and_an_edited_configuration_are_kept():
    train("Engine.max_steps=2")
    first = Path("out/config.yaml").read_text()
    train("Engine.max_steps=4")
    assert Path("out/config.1.yaml").read_text() == first
    edited = first.replace("  max_steps: 2", "  # for longer\n  max_steps: 6")
    write("out/config.yaml", edited)
    assert train(config="out/config.yaml").step == 6
    assert Path("out/config.yaml").read_text() == edited
    assert "max_steps: 6" in Path("out/config.2.yaml").read_text()


def test_the_metrics_of_a_run_without_checkpoints_outlive_the_next_run():
    train()
    shutil.rmtree("out/checkpoints")
    train()  # the same run anew
    assert not Path("out/metrics.1.jsonl").exists()
    shutil.rmtree("out/checkpoints")
    metrics = Path("out/metrics.jsonl").read_text()
    train("Global.seed=1")
    assert Path("out/metrics.1.jsonl").read_text() == metrics
    assert column("step") == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("first_write", ["Engine.logging_freq=1", "Engine.logging_freq=-1"])
def test_a_job_whose_folder_was_renamed_harms_neither_run(first_write):
    Path("text.txt").write_text(TEXT)
    options = ["Model.module=tests.faulty_modules.Faulty", first_write, PRUNES]
    options += ["Engine.save_load={output_dir: run, background: false}", "Engine.max_steps=-1"]
    Path("fault").write_text("wait")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    old = subprocess.Popen(
        command("train", "-c", SMALL, "-o", *options), env=environment(), **pipes
    )
    try:
        wait_until(Path("struck").exists, old)
        Path("run").rename("run_old")
        train("Global.seed=1", "Engine.save_load.save_steps=2", out="run")
        before = contents("run")
        with FileLock("run/.lock"):
            Path("struck").unlink()
            assert "run is no longer this job's folder" in old.communicate(timeout=60)[0]
            with pytest.raises(InputError, match="another job is using run"):
                train("Global.seed=1", out="run")
    finally:
        old.kill()
    assert old.returncode == 2
    assert contents("run") == before
    assert saved_steps("run_old") == [2]
    for out in ("run_old", "unbroken"):
        train(options[0], out=out)
    assert_same_bits(tensors("run_old"), tensors("unbroken"))


def test_eval_keeps_the_runs_predictions_and_every_result(logged):
    prepare()
    write_csv("other.csv", ROWS[:5])
    train(*CLASSIFY, "Data.Test.dataset.input_dir=rows.csv")
    own = Path("out/predictions.csv").read_text()
    first = evaluate(*CLASSIFY)
    for _ in range(2):
        second = evaluate(*CLASSIFY, "Data.Test.dataset.input_dir=other.csv")
    assert Path("out/predictions.csv").read_text() == own
    assert len(Path("out/predictions.1.csv").read_text().splitlines()) == 1 + 5
    assert "wrote 5 predictions to out/predictions.1.csv" in logged.text
    found = {path.name: json.loads(path.read_text()) for path in Path("out").glob("eval*")}
    assert found == {"eval.json": second, "eval.1.json": first}


def test_other_files_with_the_names_of_results_stay_where_they_are():
    prepare()
    write("out/predictions.csv", "id,guess\n")
    write("out/eval.json", '{"bleu": 3}\n')
    train(*CLASSIFY, "Data.Test.dataset.input_dir=rows.csv")
    results = evaluate(*CLASSIFY)
    assert Path("out/predictions.csv").read_text() == "id,guess\n"
    assert Path("out/eval.json").read_text() == '{"bleu": 3}\n'
    assert json.loads(Path("out/eval.1.json").read_text()) == results
    assert Path("out/predictions.1.csv").exists()


@pytest.mark.parametrize("name", ["fleetx.json", "tokenizer.json"])
def test_export_replaces_only_an_earlier_export(name):
    train()
    fleetx.export(small_config())
    write(f"out/exported/{name}")
    with pytest.raises(InputError, match=f"{name} exists, and export did not write it"):
        fleetx.export(small_config())
    assert Path("out/exported", name).read_text() == "mine"


def test_preprocess_replaces_only_its_own_token_files(capsys):
    write("text.txt", TEXT)
    arguments = ["preprocess", "text.txt", "--tokenizer", "bytes", "--output", "p"]
    assert main(arguments) == main(arguments) == 0
    np.savez("p_idx.npz", lens=[len(TEXT) + 1])
    before = contents(".")
    assert main(arguments) == 2
    assert "p_idx.npz exists, and fleetx did not write it" in capsys.readouterr().err
    assert contents(".") == before


KILLED_AT_A_SYNC = """
import os, sys
from fleetx.cli import main
os.fsync = lambda _: os.kill(os.getpid(), 9)
main(sys.argv[1:])
"""


@pytest.mark.parametrize(
    ("arguments", "folder"),
    [
        (["convert", "output", "models/hf", "--to", "hf"], "models"),
        (["export", "-c", str(SMALL)], "output/exported"),
    ],
    ids=["convert", "export"],
)
def test_a_rerun_removes_what_a_killed_command_left(arguments, folder):
    train(out="output")
    script = [sys.executable, "-c", KILLED_AT_A_SYNC, *arguments]
    assert subprocess.run(script, env=environment(), capture_output=True).returncode == -9
    (left,) = (path for path in Path(folder).glob(".*") if path.is_dir())
    live = left.with_name(left.name[:-16] + "0" * 16)
    live.mkdir()
    with FileLock(f"{live}.lock"):
        assert main(arguments) == 0
        assert sorted(Path(folder).glob(".*")) == [live, Path(f"{live}.lock")]


@pytest.mark.parametrize("change", ["overwritten", "cut short", "replaced", "deleted"])
def test_a_token_file_that_changes_during_a_run_is_named(change, monkeypatch):
    from fleetx.objectives.pretrain import Pretrain

    def write_tokens(name, shift):
        np.save(name, (np.arange(50_000) + shift) % 250)

    def after_update(module, applied):
        if not applied.item() or Path("changed").exists():
            return
        Path("changed").touch()
        if change == "overwritten":
            write_tokens("tokens.npy", 1)
        elif change == "replaced":
            write_tokens("new.npy", 1)
            Path("new.npy").replace("tokens.npy")
        else:
            os.truncate("tokens.npy", 200) if change == "cut short" else Path("tokens.npy").unlink()

    write_tokens("tokens.npy", 0)
    run = ["Data.Train.dataset.input_dir=tokens.npy", "Engine.max_steps=30"]
    train(*run, out="unbroken")
    monkeypatch.setattr(Pretrain, "after_update", after_update)
    with pytest.raises((InputError, FileNotFoundError), match=r"tokens\.npy"):
        train(*run)
    assert column("loss") == column("loss", "unbroken")[: len(column("loss"))]
