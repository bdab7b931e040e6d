"""int8 against llama.cpp with Q8_0. It times the new tokens or, without any, the prompt.

Put a llama.cpp built with GGML_NATIVE=ON on the PATH: conda-forge's build 9222 does not use AVX2,
so it is no fair peer.
"""

import json
import os
import subprocess
import sys
import time

import numpy as np

from benchmarks.turns import report_turn
from fleetx.common.machine import peak_resident_bytes, thread_count

PROGRAM = "llama-batched-bench"


def weight_bytes(pretrained: str) -> float:
    from fleetx.checkpoint.pretrained import open_architecture
    from fleetx.common.quantized import bytes_per_weight

    spec, _ = open_architecture(pretrained, None)
    return spec.parameter_count() * bytes_per_weight("int8")


def run_fleetx(pretrained: str, batch: int, prompt: int, new_tokens: int) -> None:
    """Unlike the peer, it also chooses each token."""
    import fleetx
    from fleetx.distributed.startup import start
    from fleetx.inference.engine import InferenceEngine
    from fleetx.inference.search import Batcher, Sampling
    from fleetx.inference.transcript import Transcript

    # The prompts repeat, so none may stay in the cache.
    keys = "Generation={weight_type: int8, decode_strategy: greedy_search, cached_tokens: 0}"
    config = fleetx.load_config("gpt_generate", [f"Model.pretrained={pretrained}", keys])
    engine = InferenceEngine(config, start(config))
    prompts = np.random.default_rng(0).integers(1000, size=(batch, prompt)).astype(np.int32)
    endless = Transcript(engine.tokenizer, ends=[])
    while True:
        searches = [Sampling(ids, new_tokens + 1, endless, config.generation, 0) for ids in prompts]
        batcher, times = Batcher(engine.decoder, batch, searches), [time.perf_counter()]
        while batcher.step():
            times.append(time.perf_counter())
        started, prefilled, ended = times[0], times[1], times[-1]
        rate = new_tokens / (ended - prefilled) if new_tokens else prompt / (prefilled - started)
        report_turn(batch * rate, peak_resident_bytes())


def run_llama_cpp(pretrained: str, batch: int, prompt: int, new_tokens: int, flash: str) -> None:
    # The first of the two runs warms it up.
    sizes = {"npp": prompt, "ntg": new_tokens, "npl": f"{batch},{batch}", "c": 1024}
    options = sizes | {"m": "model.gguf", "fa": flash}
    options |= dict.fromkeys(["t", "tb"], thread_count())
    command = [PROGRAM, "--output-format", "jsonl"]
    command += [word for name, value in options.items() for word in (f"-{name}", str(value))]
    convert = ["convert", pretrained, "model.gguf", "--to", "gguf", "--dtype", "q8_0"]
    subprocess.run([sys.executable, "-m", "fleetx", *convert], check=True)
    while True:
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as program:
            last = [line for line in program.stdout if line.startswith("{")][-1]
            peak_bytes = os.wait4(program.pid, 0)[2].ru_maxrss * 1024
        rates = json.loads(last.replace("-nan", "0").replace("nan", "0"))
        report_turn(rates["speed_tg" if new_tokens else "speed_pp"], peak_bytes)
