"""What a rank reads or decides on its own is the same on all, or all stop and name it."""

import errno
import json
import os
import shutil
import socket
import threading
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from fleetx import InputError
from fleetx.distributed.control import rendezvous
from fleetx.distributed.control.agreement import agree, agree_on_files
from fleetx.verification.ranks import free_ports
from tests.finetuning import CLASSIFY, ROWS, prepare, write_csv
from tests.helpers import SMALL, TEXT, assert_same_bits, contents, saved_steps, tensors, train
from tests.parallel.processes import control_planes, on_threads

EVERY_TWO = "Engine.save_load={save_steps: 2, keep_last: 2}"
NEWEST = "out/checkpoints/step_00000006"


@pytest.fixture
def two_ranks(monkeypatch, standing_job):
    monkeypatch.setattr("tests.helpers.standing_job", standing_job)
    return lambda trap: monkeypatch.setattr(standing_job, "trap", trap)


@pytest.fixture
def second_host(two_ranks):
    """Copies the working folder to one in which rank 1 works. Only `out` is shared."""

    def copy():
        Path("text.txt").write_text(TEXT)
        shutil.copytree(".", "host1", ignore=shutil.ignore_patterns("host1"))
        Path("out").mkdir()
        Path("host1/out").symlink_to("../out")
        two_ranks("last_rank_is_on_another_host")
        return Path("host1")

    return copy


@pytest.mark.parametrize(
    "unreadable", [f"{NEWEST}/manifest.json", f"{NEWEST}/model-00001-000.safetensors"]
)
@pytest.mark.parametrize("error", ["ESTALE", "EIO", "ENOENT"])
def test_one_ranks_read_error_stops_all_and_costs_nothing(two_ranks, unreadable, error):
    train(EVERY_TWO)
    before = contents("out/checkpoints")
    files = list(json.loads(Path(NEWEST, "manifest.json").read_text())["files"])
    # Rank 1 checks every second file.
    unreadable = unreadable if "manifest" in unreadable else f"{NEWEST}/{files[1]}"
    Path("unreadable").write_text(f"{error} {unreadable}")
    two_ranks("last_rank_cannot_read")
    with pytest.raises(InputError, match=rf"{unreadable}: .* \(on rank 1\)"):
        train(EVERY_TWO, "Engine.max_steps=12")
    assert contents("out/checkpoints") == before
    two_ranks(None)
    train(EVERY_TWO, "Engine.max_steps=12")
    train(EVERY_TWO, "Engine.max_steps=12", out="unbroken")
    assert_same_bits(tensors(), tensors("unbroken"))


@pytest.mark.parametrize("name", ["", "/manifest.json", "/optimizer-00000-000.safetensors"])
def test_a_passing_read_error_is_no_damage(any_ranks, name):
    train(EVERY_TWO, "Distributed.stall_timeout=-1")
    before = contents("out/checkpoints"), Path("out/metrics.jsonl").read_text()
    Path("unreadable").write_text(f"EIO {NEWEST}{name}")
    any_ranks.set_trap("no_rank_can_read")
    with pytest.raises(InputError, match=f"{NEWEST}{name}: Input/output error"):
        train(EVERY_TWO, "Engine.max_steps=8")
    Path("unreadable").write_text("EIO nothing")
    assert (contents("out/checkpoints"), Path("out/metrics.jsonl").read_text()) == before


def test_damage_that_only_one_reading_finds_is_not_believed(any_ranks):
    train(EVERY_TWO)
    any_ranks.set_trap("last_rank_misreads_once")
    with pytest.raises(InputError, match=r"rank \d finds that .* was altered.* finds it whole"):
        train(EVERY_TWO, "Engine.max_steps=8")
    assert saved_steps() == [4, 6]


def test_rank_0_decides_what_to_resume(two_ranks):
    train(EVERY_TWO, "Engine.max_steps=8", out="unbroken")
    train(EVERY_TWO)
    two_ranks("last_rank_lists_no_checkpoint")
    train(EVERY_TWO, "Engine.max_steps=8")
    assert_same_bits(tensors(), tensors("unbroken"))


def test_equal_copies_on_another_host_make_the_same_run(second_host):
    prepare()
    np.save("tokens.npy", np.arange(3000) % 250)
    run = ["Model.pretrained=hf", "Data.Train.dataset.input_dir=tokens.npy"]
    train(*run, out="shared")
    second_host()
    train(*run)
    assert_same_bits(tensors(), tensors("shared"))


def test_another_configuration_is_named(second_host):
    Path("run.yaml").write_text(f"_base_: {SMALL}\n")
    (second_host() / "run.yaml").write_text(f"_base_: {SMALL}\nOptimizer: {{weight_decay: 0.2}}")
    with pytest.raises(InputError, match=r"weight_decay is 0\.2 on rank 1, but 0\.1 on rank 0"):
        train(config="run.yaml")


def test_another_text_is_named(second_host):
    (second_host() / "text.txt").write_text(TEXT.replace("green", "brown"))
    with pytest.raises(InputError, match=r"disagree on the token files: .* on rank 1"):
        train()


def test_one_other_token_in_a_large_file_is_named(second_host):
    np.save("tokens.npy", ids := np.zeros(1 << 20, np.uint16))
    ids[5000] = 1  # between two of the stretches that identify a run's data
    np.save(second_host() / "tokens.npy", ids)
    with pytest.raises(InputError, match=r"tokens\.npy is CRC-32 \w+ on rank 1"):
        train("Data.Train.dataset.input_dir=tokens.npy")


def test_other_validation_rows_are_named(second_host):
    prepare()
    write_csv("valid.csv", ROWS)
    write_csv(second_host() / "valid.csv", ROWS[::-1])
    with pytest.raises(InputError, match=r"eval data, content is .* on rank 1"):
        train(*CLASSIFY, "Data.Eval.dataset.input_dir=valid.csv")


def test_other_pretrained_weights_are_named(second_host):
    prepare()
    weights = load_file(path := second_host() / "hf/model.safetensors")
    weights["transformer.h.0.mlp.c_fc.weight"][-1, -1] += 1
    save_file(weights, path)
    with pytest.raises(InputError, match=r"hf/model\.safetensors is CRC-32 \w+ on rank 1"):
        train("Model.pretrained=hf")


@pytest.mark.parametrize("fault", ["absent", "damaged"])
def test_each_hosts_copy_of_a_checkpoint_is_checked(second_host, fault):
    train(out="base")
    folder = second_host() / "base/checkpoints/step_00000006"
    path = folder / "model-00000-000.safetensors"  # which rank 0 checks in its own copy
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    if fault == "absent":
        shutil.rmtree(folder)
    with pytest.raises(InputError, match=r"rank 1"):
        train("Engine.save_load.ckpt_dir=base", "Engine.max_steps=8")
    assert saved_steps() == []


def test_another_tokenizer_is_named(second_host):
    from tokenizers import Tokenizer, models

    def write(folder, words):
        model = models.WordLevel({word: n for n, word in enumerate(words)}, "a")
        Tokenizer(model).save(str(folder / "tokenizer.json"))

    write(Path(), ["a", "b", "<|endoftext|>"])
    write(second_host(), ["b", "a", "<|endoftext|>"])
    with pytest.raises(InputError, match=r"disagree on the tokenizer: .* on rank 1"):
        train("Model.tokenizer=tokenizer.json")


@pytest.mark.parametrize(
    ("trap", "module", "message"),
    [
        (None, "tests.faulty_modules.Unseeded", "disagree on the initial weights: .* on rank 1"),
        ("last_rank_has_no_kernels", "GPTModule", "kernels is False on rank 1"),
    ],
)
def test_replicas_that_would_drift_apart_take_no_step(two_ranks, trap, module, message):
    two_ranks(trap)
    with pytest.raises(InputError, match=message):
        train(f"Model.module={module}")
    assert not Path("out/metrics.jsonl").exists()


def test_rank_0_decides_which_validation_is_the_best(two_ranks):
    run = ["Model.module=tests.faulty_modules.ScoresByRank", "Engine.eval_freq=1"]
    assert train(*run, "Engine.save_load.keep_last=-1").best_checkpoint.name == "step_00000006"
    assert saved_steps() == [1, 2, 3, 4, 5, 6]


@pytest.fixture
def deep_tree(monkeypatch):
    monkeypatch.setattr(rendezvous, "FAN_OUT", 2)
    return control_planes(9)


def test_a_rank_that_is_given_rank_0s_port_takes_none_of_its_calls(monkeypatch):
    (port,), bind, answers = free_ports(1), socket.socket.bind, []

    def bind_to_that_port_first(server, address):
        if answers:
            with socket.socket() as caller:
                answers.append(caller.connect_ex(("127.0.0.1", port)))
        else:
            answers.append("bound")
            address = (address[0], port)
        bind(server, address)

    monkeypatch.setattr(socket.socket, "bind", bind_to_that_port_first)
    with rendezvous._own_server("127.0.0.1", port) as server:
        assert server.getsockname()[1] != port
    assert answers == ["bound", errno.ECONNREFUSED]


def errors_of(work, planes):
    def run(rank):
        with pytest.raises(InputError) as caught:
            work(planes[rank])
        return str(caught.value)

    return set(on_threads(run, len(planes)))


def test_messages_of_different_phases_never_pair_up(deep_tree):
    def work(control):
        control.all_gather("the save of step 4" if control.rank == 5 else "the save of step 6", 0)

    (message,) = errors_of(work, deep_tree)
    assert "rank 5 has reached the save of step 4, but rank 0 the save of step 6" in message
    assert on_threads(lambda n: deep_tree[n].all_gather("next", n), 9) == [list(range(9))] * 9


def test_a_message_that_comes_as_a_rank_begins_to_wait_is_not_missed(monkeypatch):
    first, second = control_planes(2)
    wait, waiting = first._arrived.wait, threading.Event()

    def wait_for_the_message(timeout=None):
        """Each wait releases the lock. The message comes within the first, however short."""
        assert not waiting.is_set(), "rank 0 waits for a message that it already has"
        waiting.set()
        return wait(60)

    def work(rank):
        assert rank == 0 or waiting.wait(60)
        return (first, second)[rank].all_gather("a phase", rank)

    monkeypatch.setattr(first._arrived, "wait", wait_for_the_message)
    assert on_threads(work, 2) == [[0, 1]] * 2


@pytest.mark.parametrize("odd", [0, 7])
def test_the_minority_is_named(deep_tree, odd):
    (message,) = errors_of(lambda x: agree(x, "the seed", {"it": int(x.rank == odd)}), deep_tree)
    assert f"it is 1 on rank {odd}, but 0 on rank {int(not odd)}" in message


def test_shared_files_are_not_read_and_each_copy_is_read_once(deep_tree, monkeypatch):
    from fleetx.distributed.control import agreement

    read, describe = [], agreement.describe_file
    monkeypatch.setattr(agreement, "describe_file", lambda x: read.append(x) or describe(x))
    paths = [[Path(f"{host}-{number}") for number in range(5)] for host in range(3)]
    for path in (path for host in paths for path in host):
        path.write_text(path.name[-1])
        os.utime(path, (0, int(path.name[0])))
    on_threads(lambda rank: agree_on_files(deep_tree[rank], "them", paths[0]), 9)
    assert read == []
    on_threads(lambda rank: agree_on_files(deep_tree[rank], "them", paths[rank // 3]), 9)
    assert sorted(read) == [path for host in paths for path in host]
