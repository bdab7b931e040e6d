"""`fleetx serve` against llama-server, and under many clients of which some leave early."""

import argparse
import asyncio
import itertools
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import openai
import psutil

from benchmarks.report import hardware, number, print_table
from benchmarks.turns import Result
from fleetx.common.machine import thread_count
from fleetx.verification.ranks import free_ports

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GGUF_TYPES = {"float32": "float32", "int8": "q8_0"}
NEW_TOKENS, ROUNDS = 64, 5
_numbers = itertools.count(100)  # start each prompt, so that no server has it in its cache


class Server:
    def __init__(self, port: int, pid: int) -> None:
        self._address, self.process = f"http://127.0.0.1:{port}/v1", psutil.Process(pid)

    def client(self) -> openai.AsyncOpenAI:
        return openai.AsyncOpenAI(base_url=self._address, api_key="none", max_retries=0)

    def is_ready(self) -> bool:
        try:
            client = openai.OpenAI(base_url=self._address, api_key="none", max_retries=0)
            return bool(client.completions.create(model="m", prompt="a", max_tokens=1))
        except openai.APIError:
            return False


@contextmanager
def started(command: list[str]) -> Iterator[Server]:
    (port,) = free_ports(1)
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            server = Server(port, process.pid)
            while not server.is_ready():
                if process.poll() is not None:
                    sys.exit(f"{' '.join(command)} failed")
                time.sleep(0.5)
            yield server
        finally:
            process.kill()


def fleetx_command(weight_type: str) -> list[str]:
    keys = [f"Model.pretrained={MODEL}", f"Generation.weight_type={weight_type}"]
    return [sys.executable, "-m", "fleetx", "serve", "-c", "gpt_eval", "-o", *keys]


async def rate(server: Server, clients: int) -> float:
    """New tokens per second, with each client streaming two completions."""

    async def ask(client: openai.AsyncOpenAI) -> int:
        tokens = 0
        for _ in range(2):
            chunks = await client.completions.create(
                model="m",
                prompt=f"{next(_numbers)}. It was late at night when the ship arrived, and",
                max_tokens=NEW_TOKENS,
                temperature=0,
                stream=True,
                stream_options={"include_usage": True},
            )
            tokens += [chunk async for chunk in chunks][-1].usage.completion_tokens
        return tokens

    async with server.client() as client:
        start = time.perf_counter()
        tokens = await asyncio.gather(*(ask(client) for _ in range(clients)))
        return sum(tokens) / (time.perf_counter() - start)


def race(weight_type: str, folder: Path) -> Iterator[list[str]]:
    file = str(folder / f"{weight_type}.gguf")
    convert = ["convert", MODEL, file, "--to", "gguf", "--dtype", GGUF_TYPES[weight_type]]
    subprocess.run([sys.executable, "-m", "fleetx", *convert], check=True, capture_output=True)
    peer = ["llama-server", "-m", file, "-np", "8", "-c", "2048", "-t", str(thread_count()), "-fa"]
    with ExitStack() as stack:
        commands = [fleetx_command(weight_type), [*peer, "off"], [*peer, "on"]]
        servers = [stack.enter_context(started(command)) for command in commands]
        rates: dict[int, list[list[float]]] = {1: [], 8: []}
        for _, clients in itertools.product(range(ROUNDS), rates):
            rates[clients].append([asyncio.run(rate(server, clients)) for server in servers])
    for clients, rounds in rates.items():
        own, *peers = (Result(list(turns)) for turns in zip(*rounds, strict=True))
        best = max(peers, key=lambda peer: peer.rate)
        alone = Result([turn[0] for turn in rates[1]])
        ratios = (f"{own.ratio_to(other):.2f}x" for other in (best, alone))
        yield [weight_type, str(clients), *map(number, own.median_round(best)), *ratios]


async def soak(server: Server, requests: int, clients: int = 32) -> None:
    """Each finished answer must equal the one that the idle server gave to the same request."""
    kinds = [
        {
            "messages": [{"role": "user", "content": f"Say {n} things about {'old ' * n}ships."}],
            "max_tokens": 8 + n % 17,
            "seed": n,
        }
        for n in range(50)
    ]
    chance, numbers, memory = random.Random(0), iter(range(requests)), []
    counts = {"right": 0, "wrong": 0, "broken off": 0}

    async def answer(client: openai.AsyncOpenAI, kind: int, leaves: bool = False) -> str:
        text = ""
        async with await client.chat.completions.create(
            model="m", stream=True, **kinds[kind]
        ) as chunks:
            async for chunk in chunks:
                text += chunk.choices[0].delta.content
                if leaves and text:
                    break
        return text

    async def keep_asking(client: openai.AsyncOpenAI) -> None:
        for at in numbers:
            kind, leaves = chance.randrange(len(kinds)), at % 10 == 9
            is_right = await answer(client, kind, leaves) == expected[kind]
            counts["broken off" if leaves else "right" if is_right else "wrong"] += 1
            if (at + 1) % (requests // 10) == 0:
                memory.append(f"{server.process.memory_info().rss / 2**20:.0f}")

    async with server.client() as client:
        expected = [await answer(client, kind) for kind in range(len(kinds))]
        await asyncio.gather(*(keep_asking(client) for _ in range(clients)))
    print(f"{requests:,} requests from {clients} clients: {counts}")
    print(f"resident MiB after each tenth of them: {', '.join(memory)}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.serving", description=__doc__)
    parser.add_argument("part", choices=["speed", "soak"])
    parser.add_argument("--requests", type=int, default=2000, help="of the soak")
    options = parser.parse_args()
    if options.part == "soak":
        with started(fleetx_command("int8")) as server:
            asyncio.run(soak(server, options.requests))
        return
    if not shutil.which("llama-server"):
        sys.exit("llama.cpp's llama-server is not on the PATH")
    with tempfile.TemporaryDirectory() as folder:
        rows = [row for weight_type in GGUF_TYPES for row in race(weight_type, Path(folder))]
    print(f"\n{hardware()}\n")
    print_table(
        ["Weights", "Clients", "fleetx", "llama-server", "Speed", "Against one client"], rows
    )


if __name__ == "__main__":
    main()
