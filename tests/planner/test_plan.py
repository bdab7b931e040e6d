"""The command, and what `train` takes from the planner."""

import json
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import fleetx
from fleetx import InputError, load_config
from fleetx.cli import main
from fleetx.cli.plan import describe_workload
from fleetx.config.loader import load_config_for_any_launch
from fleetx.distributed.mesh import Layout
from fleetx.engine.preflight import preflight
from fleetx.objectives.pretrain import Pretrain
from fleetx.planner.candidates import Candidate, Candidates
from fleetx.planner.devices import GPUS
from fleetx.planner.memory import memory_of
from tests import finetuning
from tests.helpers import SMALL, column, environment, small_config, train, trained_config

PARTS = ("weights", "gradients", "optimizer", "activations", "other")


@pytest.fixture
def plan(capsys):
    def run(file, *arguments):
        code = main(["plan", "-c", str(file), *map(str, arguments)])
        out, err = capsys.readouterr()
        return (json.loads(out) if "--json" in arguments else out), err, code

    return run


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=12)
@given(
    st.sampled_from(["gpt_345M", "gpt_1.3B", "gpt_13B", "gpt_175B", "gpt_tiny_hybrid"]),
    st.sampled_from([1, 2, 6, 8, 24, 128]),
    st.sampled_from(["Global.seed=1", "Global.micro_batch_size=auto", "Global.micro_batch_size="]),
)
def test_each_listed_layout_loads_keeps_the_batch_and_fits(plan, name, count, override):
    arguments = ["-o", override, "--devices", count, "--device", "a100", "--memory", 60]
    items, _, code = plan(name, *arguments, "--json", "--top", 400)
    assert code == (0 if items else 1)
    assert [x["step_seconds"] for x in items] == sorted(x["step_seconds"] for x in items)
    for item in items[:: len(items) // 4 + 1]:
        assert sum(item[f"{part}_gib"] for part in PARTS) == pytest.approx(item["peak_gib"])
        assert item["peak_gib"] <= 60
        words = shlex.split(item["command"])
        listed = load_config(name, [override, *item["overrides"]], ranks=count)
        launched = load_config(name, words[words.index("-o") + 1 :], ranks=count)
        assert Candidate.of(listed) == Candidate.of(launched)
        assert (Candidate.of(listed).micro, Candidate.of(listed).degrees.pp) == (
            item["micro"],
            item["pp"],
        )
        batch = {"gpt_345M": 8, "gpt_1.3B": 64, "gpt_13B": 512, "gpt_175B": 1536}.get(name, 12)
        assert listed.global_.global_batch_size == launched.global_.global_batch_size == batch


def test_the_list_has_every_mode(plan):
    items, _, _ = plan("gpt_345M", "--devices", 4, "--device", "H100", "--json")
    seen = {key: {item[key] for item in items} for key in items[0] if key != "overrides"}
    assert all(seen[mode] == {1, 2, 4} for mode in ("dp", "sharding", "mp", "pp", "sep"))
    assert (seen["sharding_stage"], seen["virtual"]) == ({0, 1, 2, 3}, {1, 2, 3, 6})
    assert (seen["micro"], seen["recompute"]) == ({1, 2, 4, 8}, {None, "full_attn", "full"})
    assert seen["sequence_parallel"] == {False, True}
    assert items[0]["finish_seconds"] == 500_000 * items[0]["step_seconds"]


@pytest.mark.parametrize("count", [8, 7])
def test_when_nothing_fits_it_says_how_many_devices_would(plan, count):
    text, _, code = plan("gpt_175B", "--devices", count, "--device", "H100")
    enough = int(re.search(r"No layout fits.*fit on (\d+) devices", text)[1])
    assert code == 1
    assert plan("gpt_175B", "--devices", enough, "--device", "H100", "--top", 1)[2] == 0
    assert plan("gpt_175B", "--devices", enough - 8, "--device", "H100", "--json")[0] == []
    assert "No number of these" in plan("gpt_175B", "--device", "H100", "--memory", 1)[0]


def test_the_advice_for_cpus_knows_that_ranks_share_a_hosts_memory(plan, monkeypatch):
    monkeypatch.setattr("fleetx.planner.devices.rank_memory", lambda ranks: 24 * 2**30 // ranks)
    arguments = ["gpt_6.7B", "--device", "cpu", "--devices-per-node", 4]
    enough = int(re.search(r"fit on (\d+) devices", plan(*arguments)[0])[1])
    assert plan(*arguments, "--devices", enough, "--top", 1)[2] == 0


def test_flags_override_the_preset_and_nodes_shape_the_command(plan):
    arguments = ["gpt_6.7B", "--devices", 16, "--device", "A100", "--top", 1]
    (usual,), (faster,) = (plan(*arguments, *x, "--json")[0] for x in ([], ["--tflops", 3120]))
    assert faster["step_seconds"] < usual["step_seconds"] / 2
    assert "--nnodes 2 --master FIRST_NODE:8090 --devices 0,1,2,3,4,5,6,7 " in usual["command"]
    text = plan(*arguments, "--devices-per-node", 4, "--link", 30, "--network", 3)[0]
    assert "30 GB/s within a node, 3 GB/s between the 4 nodes" in text
    assert "do not make whole nodes of 5" in plan(*arguments, "--devices-per-node", 5)[1]


@pytest.mark.parametrize("device", [*GPUS, "rtx 4090"])
def test_each_preset_gives_tokens_per_second_and_mfu(plan, device):
    (item,), _, _ = plan("gpt_345M", "--devices", 2, "--device", device, "--top", 1, "--json")
    assert item["tokens_per_s"] == pytest.approx(8 * 1024 / item["step_seconds"])
    flops = 6 * (12 * 24 * 1024**2 + 50304 * 1024) + 6 * 24 * 1024 * 1024
    peak = GPUS.get(device, GPUS["RTX4090"]).flops
    assert item["mfu"] == pytest.approx(item["tokens_per_s"] * flops / (2 * peak), rel=1e-3)


@pytest.mark.parametrize("keys", ["enable=false", "dtype=float16"])
def test_following_the_advice_gives_bfloat16(plan, keys):
    arguments = ["gpt_345M", "--device", "A100", "-o", f"Engine.mix_precision.{keys}"]
    advice = plan(*arguments)[0].splitlines()[-1].split("For it, add ")[1].split()
    text = plan(*arguments, *advice)[0]
    assert "parameters in bfloat16" in text and "For it, add" not in text


def test_175b_is_planned_without_paddle():
    command = [sys.executable, "-X", "importtime", "-m", "fleetx", "plan", "-c", "gpt_175B"]
    command += ["--devices", "1024", "--memory", "80"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, check=True)
    assert "layouts fit" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "fleetx.planner.search" in imported and "paddle" not in imported


def test_a_finetune_takes_its_sizes_from_the_weights_and_the_data(plan):
    finetuning.prepare()
    small_config()
    text = plan(SMALL, "-o", *finetuning.CLASSIFY, "Engine.num_train_epochs=2")[0]
    assert "batches of 4 x 6 tokens, 12 steps" in text
    assert "a model_spec" in plan(SMALL, "-o", "Model.module=tests.toy_module.Weighted")[1]


def test_train_prints_the_estimate_that_plan_lists(plan, logged):
    train("Engine.max_steps=1")
    items = plan(SMALL, "--device", "cpu", "--json")[0]
    (own,) = [item for item in items if item["micro"] == 4 and not item["recompute"]]
    assert re.search(f"estimate +.* per step, {own['peak_gib']:.2f} GiB per device", logged.text)


def with_memory(monkeypatch, gibibytes):
    monkeypatch.setattr("fleetx.distributed.device.rank_memory", lambda: gibibytes * 2**30)
    monkeypatch.setattr("fleetx.distributed.device.resident_bytes", lambda: 0)


def test_auto_takes_the_largest_micro_batch_that_fits_and_a_resume_keeps_it(monkeypatch, plan):
    run = ["Global={global_batch_size: 64, micro_batch_size: Auto}", "Engine.max_steps=1"]
    items = plan(SMALL, "-o", *run, "--device", "cpu", "--json")[0]
    peaks = {item["micro"]: item["peak_gib"] for item in items if not item["recompute"]}

    def chosen(out, *more):
        train(*run, *more, out=out)
        return load_config(Path(out, "config.yaml")).global_.micro_batch_size

    with_memory(monkeypatch, (peaks[16] + peaks[32]) / 2 / 0.85)
    assert chosen("tight") == 16
    with_memory(monkeypatch, 100)
    assert (chosen("roomy"), chosen("tight", "Engine.max_steps=2")) == (64, 16)
    assert column("loss", "tight")[0] == pytest.approx(column("loss", "roomy")[0], rel=1e-6)
    with pytest.raises(InputError, match="auto, but the memory"):
        train(*run, "Model.module=tests.toy_module.Weighted")
    with pytest.raises(InputError, match="micro_batch_size is auto"):
        train(*run, "Engine.accumulate_steps=2")


@pytest.mark.usefixtures("any_ranks")
@pytest.mark.parametrize(
    "size", ["Model.hidden_size=1048576", "Model.num_layers=1e12", "Global.global_batch_size=1e9"]
)
def test_a_model_that_cannot_fit_is_refused_before_it_is_built(size):
    with pytest.raises(InputError, match=r"training takes about [\d,.]+ GiB per device .* room"):
        train(size, "Data.Train.loader.num_workers=0")


def test_on_a_gpu_only_a_clear_excess_is_refused(logged, monkeypatch):
    module = Pretrain(small_config("Global.global_batch_size=4096"), Layout())

    def fit(memory):
        gpu = replace(GPUS["A100"], memory=memory)
        monkeypatch.setattr("fleetx.engine.preflight._own_device", lambda _: gpu)
        return preflight(module, module.build_data("train")).estimate

    peak = float(re.search(r"([\d.]+) GiB per device", fit(2**40))[1]) * 2**30
    assert "training takes" not in logged.text
    fit(0.7 * peak)
    assert "training takes" in logged.text
    with pytest.raises(InputError, match="training takes"):
        fit(0.4 * peak)


def test_weights_that_cannot_fit_are_refused_for_generation(monkeypatch):
    train("Engine.max_steps=1")
    with_memory(monkeypatch, 1e-5)
    with pytest.raises(InputError, match="the weights take"):
        fleetx.generate(trained_config("out"), ["a"])


@pytest.mark.parametrize(("capability", "dtype"), [("7.5", "float32"), ("8.6", "bfloat16")])
def test_this_machines_gpu_is_planned_in_the_type_that_it_has(plan, capability, dtype, monkeypatch):
    answer = subprocess.CompletedProcess([], 0, f"Quadro RTX 8000, 49152, {capability}\n")
    monkeypatch.setattr("fleetx.planner.devices.subprocess.run", lambda *_, **__: answer)
    text = plan("gpt_345M", "-o", "Engine.mix_precision.dtype=bfloat16", "--top", 1)[0]
    assert f"parameters in {dtype}," in text and "For it, add" not in text


def test_float32_is_planned_without_tf32(plan):
    text = plan("gpt_345M", "--device", "A100", "-o", "Engine.mix_precision.enable=false")[0]
    assert " 19.5 TFLOP/s" in text


def test_the_command_has_a_private_log_folder_and_the_users_text(plan):
    override = "Engine.save_load.output_dir=a[bold]b[/x] :smile:"
    text = plan("gpt_345M", "--device", "A100", "--devices", 2, "--top", 1, "-o", override)[0]
    (line,) = [line for line in text.splitlines() if "launch" in line]
    assert '--log_dir "$(mktemp -d)"' in line and override in shlex.split(line)


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        *(("ernie4_5_0.3B", 0.36), ("ernie4_5_21B_A3B", 21.8), ("deepseek_v3", 671)),
        *(("qwen3_30B_A3B", 30.5), ("qwen3_5_0.8B", 0.752), ("qwen3_5_35B_A3B", 34.7)),
    ],
)
def test_a_published_shape_has_its_size_and_fits_its_gpus(name, billions):
    work = describe_workload(load_config_for_any_launch(name, []), GPUS["H100"])
    assert work.spec.parameter_count() == pytest.approx(billions * 1e9, rel=0.005)
    assert memory_of(work, Candidates.of([work.configured])).peak[0] < work.device.memory
