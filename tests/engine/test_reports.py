import json
import os
import pty
import re
import shutil
import signal
import socket
import struct
import subprocess
from pathlib import Path
from types import SimpleNamespace

import matplotlib.image
import pytest
from visualdl import LogReader

import fleetx
from fleetx.common.console import console
from fleetx.engine.reporting import reporter
from tests.helpers import SMALL, column, command, environment, records, small_config, train
from tests.toy_module import Weighted

SPLIT = "Data.Train.dataset.split=[8, 1, 1]"


def dashboard(tag):
    (file,) = Path("out/visualdl").iterdir()
    return [
        (point.id, point.value) for point in LogReader(file_path=str(file)).get_data("scalar", tag)
    ]


@pytest.mark.draws
def test_the_log_the_file_the_dashboard_and_the_picture_agree():
    train(SPLIT, "Engine.max_steps=3")
    train(SPLIT)
    log = Path("out/train.log").read_text()
    for row in ("257 tokens, padded to 384", "parameters  34,208", "resuming from"):
        assert row in log
    line = next(line for line in log.splitlines() if "[train] step 6/6" in line)
    names = "avg_batch_cost,speed,ips_total,ips,ips_per_device,loss_scale,learning rate,found_inf"
    for name in [*names.split(","), "memory", "grad_norm", "TFLOP/s"]:
        assert f" {name}: " in line
    last = records()[-1]
    assert f"loss: {last['loss']:.4f}" in line
    assert last["tokens_per_s"] == pytest.approx(64 / last["avg_batch_cost"])

    for name in last.keys() - {"split", "step"}:
        steps, values = zip(*dashboard(f"train/{name}"), strict=True)
        assert (list(steps), list(values)) == (column("step"), pytest.approx(column(name)))
    assert [step for step, _ in dashboard("eval/loss")] == [3, 6]
    picture = matplotlib.image.imread("out/curves.png")[..., :3]
    assert (picture[..., 0] - picture[..., 2] > 0.8).any()  # the orange of validation


def test_swanlab_gets_each_step_once_offline_and_leaves_ctrl_c_to_the_engine(monkeypatch):
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record
    from swanlab.sdk.internal.core_python.store import DataStoreReader

    handlers = []
    monkeypatch.setattr(
        Weighted, "after_update", lambda *_: handlers.append(signal.getsignal(signal.SIGINT))
    )
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it went online"))
    options = ["Model.module=tests.toy_module.Weighted", "Engine.swanlab.enable=true"]
    train(*options, "Engine.max_steps=3")
    shutil.rmtree("out/swanlab")
    train(*options)
    assert handlers[-1].__module__ == "fleetx.common.signals"

    reader = DataStoreReader()
    reader.open(*Path("out/swanlab").glob("*/*.swanlab"))
    scalars = [Record.FromString(entry).scalar for entry in reader]
    reader.close()
    for name in ("loss", "targets"):
        found = sorted((x.step, x.value.number) for x in scalars if x.key == f"train/{name}")
        assert found == list(zip(column("step"), column(name), strict=True))


def wandb_records(path):
    """The file has LevelDB's blocks of 32 KiB, behind a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, parts = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        _, size, kind = struct.unpack_from("<IHB", content, at)
        parts, at = parts + content[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):  # whole, or the last part
            yield Record.FromString(parts)
            parts = b""


def test_tensorboard_and_wandb_hold_a_resumed_run_with_each_step_once(monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(Path("home").absolute()))
    options = [SPLIT, "Engine={tensorboard: {enable: true}, wandb: {enable: true}, eval_freq: 2}"]
    train(*options, "Engine.max_steps=4")
    (first,) = Path("out/wandb").glob("offline-run-*/*.wandb")
    shutil.rmtree("out/checkpoints/step_00000004")  # as if it had been killed before that save
    train(*options)

    board = EventAccumulator("out/tensorboard", purge_orphaned_data=False).Reload()
    (file,) = Path("out/wandb").glob("offline-run-*/*.wandb")
    assert file.name == first.name  # the run's id
    items = (x.history.item for x in wandb_records(file) if x.HasField("history"))
    rows = [{x.key or x.nested_key[0]: json.loads(x.value_json) for x in row} for row in items]
    for split, steps in ("train", [1, 2, 3, 4, 5, 6]), ("eval", [2, 4, 6]), ("test", [6]):
        tag, losses = f"{split}/loss", column("loss", split=split)
        expected = list(zip(steps, map(pytest.approx, losses), strict=True))
        assert [(x.step, x.value) for x in board.Scalars(tag)] == expected
        assert [(x["_step"], x[tag]) for x in rows if tag in x] == expected


def test_the_stored_configuration_runs_again():
    train(SPLIT)
    again = fleetx.load_config("out/config.yaml", ["Engine.save_load.output_dir=again"])
    assert again.model.vocab_size == 257
    fleetx.train(again)
    assert column("loss", "again") == column("loss")


def test_the_profiler_writes_a_trace_with_our_kernels(logged, kernels):
    train("Profiler={enable: true, scheduler: [1, 3], profiler_log: trace}")
    (trace,) = Path("trace").iterdir()
    names = [event.get("name", "") for event in json.loads(trace.read_text())["traceEvents"]]
    assert sum(name.startswith("fleetx::attention_forward") for name in names) == 2 * 2
    assert "fleetx::matmul" in logged.text


def test_a_terminal_gets_progress_bars():
    small_config()
    reader, terminal = pty.openpty()
    run = ["Model.module=tests.toy_module.Weighted", "Engine={max_steps: 400, logging_freq: 100}"]
    arguments = command("train", "-c", SMALL, "-o", *run)
    env = environment(TERM="xterm", COLUMNS="120")
    with subprocess.Popen(
        arguments, env=env, stdout=subprocess.DEVNULL, stderr=terminal
    ) as process:
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError):  # how a terminal says that the other side has gone
            while True:
                shown += os.read(reader, 1 << 16)
    os.close(reader)
    assert process.returncode == 0
    for text in ("━", "this step", " left", "targets=1", "[train] step 400/400"):
        assert text in shown.decode()
    (line,) = re.findall(r"\[train] step 400/400.*", shown.decode())
    assert len(line) <= 100 and line.count("/s") == 1, line


def test_a_resumed_runs_time_left_comes_from_its_own_steps_however_long(monkeypatch):
    now = 0.0
    monkeypatch.setattr(reporter, "time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr(console, "get_time", lambda: now)
    display = reporter.ProgressDisplay(90, 100)
    for done in (91, 92, 93):
        now += 120
        display.within_step(done, 0)
    display.show(1.5, {"[red]a\x1b": 2})
    with console.capture() as shown:
        console.print(display.bars)
    assert re.search(r"step 93/100 .* loss 1.5000 0:06:00 elapsed 0:14:00 left", shown.get())
    assert "[red]a\ufffd=2" in shown.get()
