import json
import subprocess
import sys
from pathlib import Path

import pytest

import fleetx
from fleetx.cli import main
from tests.helpers import ROOT, SMALL, environment, run_command, small_config


def test_results_go_to_standard_output_and_the_log_to_standard_error():
    small_config()
    script = [sys.executable, ROOT / "tools/train.py", "-c", SMALL]
    done = subprocess.run(script, capture_output=True, text=True, check=True)
    assert done.stdout.startswith("finished at step 6, train loss ")
    assert done.stdout.endswith("checkpoint: output/checkpoints/step_00000006\n")
    assert "[train] step 6/6" in done.stderr
    assert "warn" not in done.stderr.lower()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "-c", "missing.yaml"], "missing.yaml is neither a file nor"),
        (["train", "-c", SMALL], "text.txt does not exist"),
        (["train", "-c", SMALL, "-o", "Global.device=gpu"], "Global.device is gpu, but"),
        (["verify", "-c", SMALL, "--device", "gpu"], "--device is gpu, but"),
        (["preprocess", ".", "--tokenizer=bytes", "--output=p"], "holds no data files"),
        (["preprocess", SMALL, "--tokenizer=./none", "--output=p"], "./none does not exist"),
    ],
)
def test_bad_input_exits_with_2_and_one_message(arguments, message):
    done = run_command(*arguments, CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stdout) == (2, "")
    (line,) = done.stderr.splitlines()
    assert line.startswith("error: ")
    assert message in line


def test_a_path_that_the_locale_cannot_spell_is_named():
    Path("b.yaml").write_text("Engine: {save_load: {output_dir: größe}}", "utf-8")
    done = run_command("train", "-c", "b.yaml", LC_ALL="C", PYTHONUTF8="0")
    assert done.returncode == 2
    assert done.stderr == "error: this locale cannot spell 'gr\\xf6\\xdfe'; set PYTHONUTF8=1\n"


@pytest.mark.parametrize("arguments", ["--help", "train -h", "train -c gpt_tiny -o No.key=1"])
def test_help_and_configuration_errors_come_before_paddle(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "fleetx", *arguments.split()]
    imports = subprocess.run(command, env=environment(), capture_output=True, text=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "fleetx.cli" in modules
    assert "paddle" not in modules


def test_the_public_names_exist():
    assert all(getattr(fleetx, name) for name in fleetx.__all__)
    assert {*fleetx.__all__} <= {*dir(fleetx)}


def test_a_notebook_shows_bad_input_with_only_the_users_own_calls():
    with pytest.raises(fleetx.InputError) as caught:
        fleetx.load_config("sft", ["Engine.max_step=1"])
    place, message = caught.value._render_traceback_()
    assert place.endswith('fleetx.load_config("sft", ["Engine.max_step=1"])')
    assert message == f"{caught.typename}: {caught.value}"


def test_escape_sequences_in_a_file_reach_neither_the_terminal_nor_the_log(capfd):
    clear = "\x1b[2J"
    Path("rows.csv").write_text("text,label\n" + f"good,a{clear}\nbad,b\n" * 4)
    Path("rows.jsonl").write_text(json.dumps({f"q{clear}": "a"}))
    for kind, file, status in (("Table", "rows.csv", 0), ("Instruction", "rows.jsonl", 2)):
        data = f"Data.Train.dataset={{name: {kind}Dataset, input_dir: {file}}}"
        folder = f"Engine.save_load.output_dir={kind}"
        assert main(["train", "-c", str(SMALL), "-o", data, folder]) == status
        for text in ("".join(capfd.readouterr()), Path(kind, "train.log").read_text()):
            assert "\ufffd[2J" in text
            assert "\x1b" not in text
