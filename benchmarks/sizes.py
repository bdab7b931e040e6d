"""The time and memory that the largest supported sizes take, under `ulimit -n 1024`.

tests/reliability/test_scale.py runs the same jobs, and checks their results.
"""

import argparse
import json
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil

from fleetx import load_config
from fleetx.common.files import json_line, with_checksum
from fleetx.common.machine import hush_paddle_import, peak_resident_bytes, resident_bytes
from fleetx.config.fields import flattened
from fleetx.distributed.control.agreement import agree
from fleetx.distributed.control.plane import ControlPlane
from fleetx.distributed.control.rendezvous import meet
from fleetx.distributed.parameters.shard import Shard
from fleetx.spec.block import Tensors
from fleetx.spec.transformer import TransformerSpec
from fleetx.verification.ranks import free_ports

RANKS, MP = 1024, 8
_THREADS = 8  # simulated ranks in one process
_SMALL = "Model={hidden_size: 32, num_layers: 2, num_attention_heads: 4}"
_MIB = 2**20

Figures = dict[str, Any]


def _train(*overrides: str) -> Figures:
    """Adds one step or more to the run in `out`."""
    options = [_SMALL, "Engine={logging_freq: 1, eval_freq: -1, test_iters: 0}", *overrides]
    command = [sys.executable, "-m", "fleetx", "train", "-c", "gpt_tiny", "-o", *options]
    started, figures = time.perf_counter(), {}
    pipes: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "Engine.save_load.output_dir=out"], **pipes) as job:
        for line in job.stderr or ():
            if line.startswith("[train]"):
                figures.setdefault("seconds to the first step", time.perf_counter() - started)
        _, status, usage = os.wait4(job.pid, 0)
    assert status == 0, line
    return figures | {"seconds": time.perf_counter() - started, "peak MiB": usage.ru_maxrss / 1024}


def token_shards(count: int = 10_000, tokens: int = 100_000) -> Figures:
    Path("shards").mkdir()
    ids = np.random.default_rng(0).integers(256, size=tokens + count, dtype=np.uint16)
    for number in range(count):
        np.save(f"shards/{number:05}.npy", ids[number : number + tokens])
    return _train("Data.Train.dataset.input_dir=shards", "Engine.max_steps=20")


def long_log(lines: int = 1_000_000) -> Figures:
    """Resumes a run that has reported so many steps, and a thousand more after its last save."""
    _train("Engine.max_steps=1")
    first = json.loads(Path("out/metrics.jsonl").read_text())
    with Path("out/metrics.jsonl").open("w") as file:
        for step in range(1, lines + 1000):
            file.write(json_line(first | {"step": step, "loss": 9 / step**0.1}))
            if step % 500 == 0:
                file.write(json_line({"split": "eval", "step": step, "loss": 9.3 / step**0.1}))
    folder = Path("out/checkpoints/step_00000001").rename(f"out/checkpoints/step_{lines:08}")
    body = json.loads((folder / "manifest.json").read_text())
    body["state"]["step"] = lines
    del body["crc32"]
    (folder / "manifest.json").write_text(with_checksum(body))
    return _train(f"Engine.max_steps={lines + 2}")


def _on_all_ranks(work: Callable[[ControlPlane], Figures]) -> Figures:
    """Rank 0 has a process to itself, whose figures these are. The others are threads."""
    (port,), context = free_ports(1), multiprocessing.get_context("fork")

    def run(rank: int) -> Figures:
        started = time.perf_counter()
        control = meet("127.0.0.1", port, rank, RANKS, 120)
        control.barrier("the start")
        figures = {"seconds to meet": time.perf_counter() - started} | work(control)
        figures["open files"] = psutil.Process().num_fds()
        control.leave("end")
        return figures

    def run_threads(first: int) -> None:
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(run, range(first, min(first + _THREADS, RANKS))))

    others = [context.Process(target=run_threads, args=[n]) for n in range(1, RANKS, _THREADS)]
    for process in others:
        process.daemon = True
        process.start()
    idle, pipes = resident_bytes(), 2 * len(others)  # which only the simulation needs
    figures = run(0)
    for process in others:
        process.join()
        assert process.exitcode == 0
    figures["open files"] -= pipes
    return figures | {"MiB added on rank 0": (peak_resident_bytes() - idle) / _MIB}


def control_plane() -> Figures:
    settings = flattened(load_config("gpt_175B", ranks=RANKS).as_dict())

    def work(control: ControlPlane) -> Figures:
        started = time.perf_counter()
        agree(control, "the configuration", settings)
        agreed, cpu = time.perf_counter(), time.process_time()
        for number in range(10):
            total = control.decide(f"round {number}", lambda: control.rank, sum)
            assert total == RANKS * (RANKS - 1) // 2
        return {
            "seconds to agree": agreed - started,
            "seconds per decision": (time.perf_counter() - agreed) / 10,
            "CPU seconds of that on rank 0": (time.process_time() - cpu) / 10,
        }

    return _on_all_ranks(work)


@cache
def _tensors(**sizes: int) -> Tensors:
    return TransformerSpec(**sizes).tensors()


def shards_of_175b(rank: int) -> list[Shard]:
    """The weights that a rank saves at mp 8 x sharding 128."""
    sizes = {"vocab_size": 50257, "hidden_size": 12288, "num_layers": 96}
    sizes |= {"num_attention_heads": 96, "ffn_hidden_size": 49152, "max_position_embeddings": 2048}
    (sharding, mp), shards = divmod(rank, MP), []
    for name, tensor in _tensors(**sizes).items():
        shard, axis = Shard.whole(name, tensor.shape), tensor.split_axis
        if axis is not None:
            shard = shard.narrow(axis, mp * tensor.shard_length(MP), tensor.shard_length(MP))
        if is_matrix := tensor.role not in ("norm", "vector"):
            shard = shard.narrow(0, sharding * (rows := -(-shard.shape[0] // (RANKS // MP))), rows)
        if (axis is not None or mp == 0) and (is_matrix or sharding == 0):
            shards.append(shard)
    return shards


def manifest() -> Figures:
    """The real writer and reader, with empty files in place of the 2 TB of tensors."""
    hush_paddle_import()
    from fleetx.checkpoint import reader, writer

    folder, nothing = Path("step_00000001"), partial(np.zeros, 0)

    def work(control: ControlPlane) -> Figures:
        weights = shards_of_175b(control.rank)
        moments = [x.renamed(f"{x.name}/moment{n}") for x in weights for n in (1, 2)]
        stored = ([(shard, nothing) for shard in shards] for shards in (weights, moments))
        control.barrier("the save")
        started, cpu = time.perf_counter(), time.process_time()
        writer.write_checkpoint(folder, writer.Contents(*stored, {}, {}, {}), control)
        return {
            "seconds to save, all ranks on these cores": time.perf_counter() - started,
            "CPU seconds to save on rank 0": time.process_time() - cpu,
        }

    with (
        patch.object(writer, "save_arrays", lambda _, path: path.touch()),
        patch.object(writer, "_seal", lambda _: {"size": 1 << 29, "crc32": 0}),
    ):
        figures = _on_all_ranks(work)

    files, rank, started = set(), 517, time.process_time()
    with (
        patch.object(reader, "fault_of", lambda *_: None),
        patch.object(reader, "read_slice", lambda path, *_: files.add(path.name)),
    ):
        checkpoint = reader.Checkpoint(folder, ControlPlane())
        for shard in shards_of_175b(rank):
            for ending in ("", "/moment1", "/moment2"):
                checkpoint.read(shard.renamed(shard.name + ending))
    assert {name.split("-")[1] for name in files} == {f"{rank:05}"}
    return figures | {
        "CPU seconds for a rank to find its pieces": time.process_time() - started,
        "values": sum(int(np.prod(shape)) for shape in checkpoint.shapes.values()),
        "manifest MiB": (folder / "manifest.json").stat().st_size / _MIB,
    }


JOBS: dict[str, Callable[..., Figures]] = {
    job.__name__: job for job in (token_shards, control_plane, manifest, long_log)
}


def measure(job: str, *sizes: int) -> Figures:
    """In a process of its own, in the working folder."""
    command = [sys.executable, "-m", "benchmarks.sizes", "--job", job, *map(str, sizes)]
    limit = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (1024, 1024))
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    return json.loads(subprocess.check_output(command, env=environment, preexec_fn=limit))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", nargs="+", help=argparse.SUPPRESS)
    if job := parser.parse_args().job:
        print(json.dumps(JOBS[job[0]](*map(int, job[1:]))))
        return
    runs = [("long_log", 1000), ("long_log",), ("token_shards", 10), ("token_shards",)]
    for run in [*runs, ("control_plane",), ("manifest",)]:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            figures = ", ".join(f"{name}: {value:.3g}" for name, value in measure(*run).items())
        print(f"{' '.join(map(str, run))}: {figures}", flush=True)


if __name__ == "__main__":
    main()
