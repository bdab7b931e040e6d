"""Starts the ranks of a job on this machine, without the launcher."""

import os
import socket
import time
from contextlib import ExitStack
from pathlib import Path
from subprocess import DEVNULL, STDOUT, Popen
from typing import Any

import fleetx

_LOG_TAIL = 3000


class JobFailedError(Exception):
    """The message is the end of a failed rank's output."""

    def __init__(self, message: str, exit_code: int | None = None) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def rank_environments(size: int, on_gpus: bool = False) -> list[dict[str, str]]:
    paths = [str(Path(fleetx.__file__).parents[1]), os.environ.get("PYTHONPATH")]
    shared = {name: text for name, text in os.environ.items() if not name.startswith("PADDLE_")}
    shared |= {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    shared |= {} if on_gpus else {"CUDA_VISIBLE_DEVICES": ""}
    shared.pop("OMP_NUM_THREADS", None)  # importing Paddle has set it to 1
    if size == 1:
        return [shared]
    addresses = [f"127.0.0.1:{port}" for port in free_ports(size)]
    shared |= {"PADDLE_MASTER": addresses[0], "PADDLE_TRAINER_ENDPOINTS": ",".join(addresses)}
    shared |= {"PADDLE_TRAINERS_NUM": str(size), "PADDLE_LOCAL_SIZE": str(size)}
    return [
        shared
        | {"PADDLE_TRAINER_ID": str(rank), "PADDLE_CURRENT_ENDPOINT": address}
        | ({"FLAGS_selected_gpus": str(rank)} if on_gpus else {})
        for rank, address in enumerate(addresses)
    ]


def run_ranks(
    size: int, command: list[Any], logs: Path, seconds: float, on_gpus: bool = False, **options: Any
) -> None:
    """No rank outlives this call. `options` are for Popen."""
    logs.mkdir(parents=True, exist_ok=True)
    paths, ranks = [logs / f"rank{rank}.log" for rank in range(size)], []
    with ExitStack() as stack:
        for path, env in zip(paths, rank_environments(size, on_gpus), strict=True):
            output = stack.enter_context(path.open("wb"))
            rank = Popen(command, env=env, stdin=DEVNULL, stdout=output, stderr=STDOUT, **options)
            stack.callback(rank.wait)
            stack.callback(rank.kill)
            ranks.append(rank)
        deadline = time.monotonic() + seconds
        while any(code != 0 for code in [rank.poll() for rank in ranks]):
            for number, rank in enumerate(ranks):
                if code := rank.returncode:
                    tail = paths[number].read_text(errors="replace").strip()[-_LOG_TAIL:]
                    raise JobFailedError(tail or f"rank {number} ended with {code}", code)
            if time.monotonic() > deadline:
                raise JobFailedError(f"the ranks did not finish within {seconds:g} seconds")
            time.sleep(0.05)
