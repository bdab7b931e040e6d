"""int8 and int4 against llama.cpp with Q8_0 and Q4_0.

The races time the new tokens or, without any, the prompt. Run as a program, this file compares
perplexities: `python -m benchmarks.quantized wiki.test.tokens`.

Put a llama.cpp built with GGML_NATIVE=ON on the PATH: conda-forge's build 9222 does not use AVX2,
so it is no fair peer.
"""

import argparse
import json
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.turns import report_turn
from fleetx.common.machine import peak_resident_bytes, thread_count
from fleetx.common.quantized import bytes_per_weight, tensor_type

PROGRAM = "llama-batched-bench"
GGUF_TYPES = {"int8": "q8_0", "int4": "q4_0"}
WINDOW = 512  # tokens


def weight_bytes(pretrained: str, weight_type: str) -> float:
    """Of a model with a tied head."""
    from fleetx.checkpoint.pretrained import open_architecture

    spec, _ = open_architecture(pretrained, None)
    table = spec.vocab_size * spec.hidden_size
    others = (spec.parameter_count() - table) * bytes_per_weight(weight_type)
    return others + table * bytes_per_weight(tensor_type(weight_type, is_table=True))


def _engine(pretrained: str, weight_type: str) -> Any:
    import fleetx
    from fleetx.distributed.startup import start
    from fleetx.inference.engine import InferenceEngine

    keys = [f"Model.pretrained={pretrained}", f"Generation.weight_type={weight_type}"]
    # The prompts repeat, so none may stay in the cache.
    keys += ["Generation={decode_strategy: greedy_search, cached_tokens: 0}"]
    config = fleetx.load_config("gpt_generate", keys)
    return config, InferenceEngine(config, start(config))


def _convert(pretrained: str, target: str, dtype: str) -> None:
    convert = ["convert", pretrained, target, "--to", "gguf", "--dtype", dtype]
    subprocess.run([sys.executable, "-m", "fleetx", *convert], check=True)


def _arguments(options: dict[str, object]) -> list[str]:
    options = options | dict.fromkeys(["t", "tb"], thread_count())
    return [word for name, value in options.items() for word in (f"-{name}", str(value))]


def run_fleetx(pretrained: str, weight_type: str, batch: int, prompt: int, new_tokens: int) -> None:
    """Unlike the peer, it also chooses each token."""
    from fleetx.inference.batching import Batcher
    from fleetx.inference.search import Sampling
    from fleetx.inference.transcript import Transcript

    config, engine = _engine(pretrained, weight_type)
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


def run_llama_cpp(
    pretrained: str, weight_type: str, batch: int, prompt: int, new_tokens: int, flash: str
) -> None:
    # The first of the two runs warms it up.
    sizes = {"npp": prompt, "ntg": new_tokens, "npl": f"{batch},{batch}", "c": 1024}
    options = sizes | {"m": "model.gguf", "fa": flash}
    command = [PROGRAM, "--output-format", "jsonl", *_arguments(options)]
    _convert(pretrained, "model.gguf", GGUF_TYPES[weight_type])
    while True:
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as program:
            last = [line for line in program.stdout if line.startswith("{")][-1]
            peak_bytes = os.wait4(program.pid, 0)[2].ru_maxrss * 1024
        rates = json.loads(last.replace("-nan", "0").replace("nan", "0"))
        report_turn(rates["speed_tg" if new_tokens else "speed_pp"], peak_bytes)


def own_perplexity(pretrained: str, weight_type: str, text: Path, windows: int) -> float:
    """As llama-perplexity does, it scores what follows the middle of each window."""
    from fleetx.data.evaluation_sets import Passage

    _, engine = _engine(pretrained, weight_type)
    tokens, targets = engine.tokenizer.encode([text.read_text()])[0], WINDOW // 2 - 1
    rows = np.reshape(tokens[: windows * WINDOW], (windows, WINDOW))
    total = sum(engine.score([Passage(row, targets)])[0][0] for row in rows)
    return math.exp(-total / (windows * targets))


def llama_cpp_perplexity(pretrained: str, weight_type: str, text: Path, windows: int) -> float:
    """Of weights that llama.cpp has quantized itself."""
    with tempfile.TemporaryDirectory() as folder:
        exact, model = f"{folder}/exact.gguf", f"{folder}/model.gguf"
        _convert(pretrained, exact, "bfloat16")
        quantize = ["llama-quantize", exact, model, GGUF_TYPES[weight_type]]
        subprocess.run(quantize, check=True, capture_output=True)
        options = _arguments({"m": model, "f": text, "c": WINDOW, "b": WINDOW})
        command = ["llama-perplexity", "--no-escape", "--chunks", str(windows), *options]
        output = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", output)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description="Perplexities of fleetx and of llama.cpp.")
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M")
    parser.add_argument("--type", choices=GGUF_TYPES, default="int4")
    parser.add_argument("--windows", type=int, default=64, help=f"of {WINDOW} tokens")
    given = parser.parse_args()
    work = given.model, given.type, given.text, given.windows
    print(f"llama.cpp, {GGUF_TYPES[given.type].upper()}: {llama_cpp_perplexity(*work):.3f}")
    print(f"fleetx, {given.type}: {own_perplexity(*work):.3f}")


if __name__ == "__main__":
    main()
