"""Which contestants meet, and what one unit of their work costs the hardware."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import (
    distillation,
    inference,
    jobs,
    limits,
    optimizers,
    quantized,
    recipes,
    rl,
    tokenizing,
    training,
)
from benchmarks.turns import PEER_SETTINGS, Contestant
from fleetx.common.machine import has_bfloat16

_GPT2 = training.SIZES["124M"].spec()


class MissingDataError(Exception):
    """The race cannot run here."""


@dataclass(frozen=True)
class Race:
    title: str
    unit: str
    own: Contestant
    peers: list[Contestant]  # the fastest counts
    rounds: int
    limit: limits.Limit | None = None
    cost: float = 0.0  # operations or bytes per unit of work

    def figure(self, rate: float) -> float:
        """In the race's unit. That of a whole job is seconds."""
        return 1 / rate if self.unit == "s" else rate


def _own(function: Callable[..., None], **settings: Any) -> Contestant:
    return Contestant("fleetx", function, settings)


def _peer(name: str, function: Callable[..., None], **settings: Any) -> Contestant:
    return Contestant(name, function, settings, PEER_SETTINGS)


def _require_type(bfloat16: bool) -> None:
    if bfloat16 and not has_bfloat16():
        raise MissingDataError("this processor has neither avx512_bf16 nor amx_bf16")


def _training(
    size: str,
    batch: int,
    length: int,
    dropout: float = 0.0,
    bfloat16: bool = False,
    lora_rank: int = 0,
) -> Race:
    _require_type(bfloat16)
    work = {"size": size, "batch": batch, "length": length, "dropout": dropout}
    work |= {"bfloat16": bfloat16, "lora_rank": lora_rank}
    peer = "peft" if lora_rank else "transformers" if training.SIZES[size].family else "PyTorch"
    peers = [
        _peer(f"{peer} eager", training.train_torch, compiled=False, **work),
        _peer(f"{peer} compiled", training.train_torch, compiled=True, **work),
    ]
    title = f"{size} step, {batch} x {length}" + (f", dropout {dropout:g}" if dropout else "")
    title += f", LoRA rank {lora_rank}" * bool(lora_rank) + ", bfloat16" * bfloat16
    cost = training.SIZES[size].spec(lora_rank).flops_per_token(length)
    limit = limits.BFLOAT16_MATMULS if bfloat16 else limits.MATMULS
    return Race(title, "tokens/s", _own(training.train_fleetx, **work), peers, 7, limit, cost)


def _job(objective: str, steps: int, shared: bool = True, bfloat16: bool = False) -> Race:
    _require_type(bfloat16)
    work = {"objective": objective, "steps": steps, "shared": shared, "bfloat16": bfloat16}
    remarks = [*([] if shared else ["nothing shared"]), *(["bfloat16"] if bfloat16 else [])]
    title = ", ".join([f"{objective.upper()} job of {steps} steps", *remarks])
    own, peer = _own(jobs.train_fleetx, **work), _peer("TRL", jobs.train_trl, **work)
    return Race(title, "s", own, [peer], 3)


def _grpo(new_tokens: int, passes: list[int], rounds: int) -> Race:
    """TRL divides a step into so many passes."""
    own = _own(rl.step_fleetx, new_tokens=new_tokens)
    peers = [_peer(f"TRL in {n}", rl.step_trl, new_tokens=new_tokens, passes=n) for n in passes]
    return Race(f"GRPO step, {new_tokens} new tokens", "s", own, peers, rounds)


def _distillation(lora: bool = False, bfloat16: bool = False) -> Race:
    _require_type(bfloat16)
    work = {"lora": lora, "bfloat16": bfloat16}
    title = "Distillation step, 360M to 135M" + ", LoRA" * lora + ", bfloat16" * bfloat16
    own, peer = _own(distillation.step_fleetx, **work), _peer("TRL", distillation.step_trl, **work)
    return Race(title, "s", own, [peer], 3)


def _first_token() -> Race:
    peer = Contestant("import paddle", jobs.import_paddle)
    return Race("SmolLM2-135M to its first token", "s", _own(jobs.first_token), [peer], 5)


def _moe_against_dense() -> Race:
    """The dense MLP is as wide as a token's two experts together."""
    race = _training("moe", 8, 256)
    dense = Contestant(
        "dense fleetx", race.own.function, race.own.settings | {"size": "its dense twin"}
    )
    return replace(race, peers=[dense])


def _time_to_loss() -> Race:
    path = _public("tinyshakespeare/input.txt")
    own = _own(recipes.reach_loss, recipe="shakespeare_muon", path=path)
    peer = Contestant(
        "the GPT-2 recipe", recipes.reach_loss, {"recipe": "shakespeare", "path": path}
    )
    return Race(f"Shakespeare to a loss of {recipes.LOSS:.2f}", "runs/min", own, [peer], 3)


def _public(name: str) -> str:
    path = Path(os.environ.get("FLEETX_DATA", "data"), name).absolute()
    if not path.exists():
        raise MissingDataError(f"{path} does not exist; FLEETX_DATA names the folder of data sets")
    return str(path)


def _adamw() -> Race:
    own, peer = _own(optimizers.step_fleetx), _peer("PyTorch fused", optimizers.step_torch)
    cost = optimizers.BYTES_PER_VALUE
    return Race("AdamW with clipping", "values/s", own, [peer], 7, limits.UPDATING, cost)


def _qlora() -> Race:
    race = _training("SmolLM2-135M", 4, 256, lora_rank=16)
    own = _own(race.own.function, **race.own.settings, base_type="int4")
    peer = Contestant("LoRA in float32", race.own.function, race.own.settings)
    return replace(race, title=f"{race.title}, int4 base", own=own, peers=[peer])


def _decoding(size: str, batch: int) -> Race:
    work = {"pretrained": inference.weights_of(size), "batch": batch}
    own = _own(inference.decode_fleetx, **work)
    peer = _peer("transformers", inference.decode_transformers, **work)
    cost = 4 * training.SIZES[size].spec().parameter_count() / batch
    return Race(f"{size} decoding, batch {batch}", "tokens/s", own, [peer], 7, limits.READING, cost)


def _quantized(weight_type: str, size: str, batch: int, prompt: int, new_tokens: int) -> Race:
    if not shutil.which(quantized.PROGRAM):
        raise MissingDataError(f"llama.cpp's {quantized.PROGRAM} is not on the PATH")
    name = f"HuggingFaceTB/{size}"
    work = {"batch": batch, "prompt": prompt, "new_tokens": new_tokens}
    work |= {"pretrained": name, "weight_type": weight_type}
    own = _own(quantized.run_fleetx, **work)
    peers = [
        _peer(f"llama.cpp, flash attention {flash}", quantized.run_llama_cpp, flash=flash, **work)
        for flash in ("off", "on")
    ]
    if not new_tokens:
        return Race(f"{size} {weight_type}, prompt of {prompt}", "tokens/s", own, peers, 7)
    title = f"{size} {weight_type} decoding, batch {batch}"
    cost = quantized.weight_bytes(name, weight_type) / batch
    return Race(title, "tokens/s", own, peers, 7, limits.READING, cost)


def _lambada() -> Race:
    path = _public("lambada/lambada_test.jsonl")
    own = _own(inference.lambada_fleetx, path=path)
    peer = _peer("transformers", inference.lambada_transformers, path=path)
    head, passages = 2 * _GPT2.vocab_size * _GPT2.hidden_size, inference.lambada_examples(path)
    cost = sum(
        (len(tokens) - 1) * (_GPT2.flops_per_token(len(tokens)) / 3 - head) + targets * head
        for tokens, targets in passages
    )
    title = f"LAMBADA, {len(passages)} examples"
    return Race(title, "examples/s", own, [peer], 3, limits.MATMULS, cost / len(passages))


def _data_parallel() -> Race:
    """Each rank has four micro-batches, and one process all eight."""
    work = {"size": "124M", "batch": 8, "length": 128, "overrides": ["Global.micro_batch_size=1"]}
    own = Contestant("fleetx", training.train_fleetx, work, ranks=2)
    peer = Contestant("one process", training.train_fleetx, work)
    cost = _GPT2.flops_per_token(128)
    return Race("124M step at dp2", "tokens/s", own, [peer], 7, limits.MATMULS, cost)


def _preprocess() -> Race:
    own = _own(tokenizing.preprocess_fleetx, megabytes=100)
    peer = _peer("tokenizers", tokenizing.encode_tokenizers, megabytes=100)
    return Race("preprocess, 100 MB", "MB/s", own, [peer], 3)


RACES: dict[str, Callable[[], Race]] = {
    "step": partial(_training, "124M", 8, 128),
    "step-long": partial(_training, "124M", 1, 1024),
    "dropout": partial(_training, "124M", 8, 128, 0.1),
    "dropout-long": partial(_training, "124M", 1, 1024, 0.1),
    "small": partial(_training, "small", 12, 64),
    "small-odd": partial(_training, "small Llama", 12, 64),
    "llama-step": partial(_training, "SmolLM2-135M", 4, 256),
    "llama-step-long": partial(_training, "SmolLM2-135M", 1, 2048),
    "lora-step": partial(_training, "SmolLM2-135M", 4, 256, lora_rank=16),
    "qlora-step": _qlora,
    "bf16-step": partial(_training, "124M", 8, 128, bfloat16=True),
    "bf16-step-long": partial(_training, "124M", 1, 1024, bfloat16=True),
    "bf16-llama-step": partial(_training, "SmolLM2-135M", 4, 256, bfloat16=True),
    "bf16-lora-step": partial(_training, "SmolLM2-135M", 4, 256, bfloat16=True, lora_rank=16),
    "gemma-step": partial(_training, "Gemma 3 270M", 2, 256),
    "deepseek-step": partial(_training, "DeepSeek-V3 150M", 4, 256),
    "hybrid-step": partial(_training, "Qwen3.5 150M", 1, 2048),
    "mixture": partial(_training, "moe", 8, 256),
    "mixture-64": partial(_training, "moe with 64 experts", 8, 256),
    "mixture-dense": _moe_against_dense,
    "sft-job": partial(_job, "sft", 6),
    "dpo-job": partial(_job, "dpo", 3),
    "sft-job-unshared": partial(_job, "sft", 6, shared=False),
    "bf16-sft-job": partial(_job, "sft", 6, bfloat16=True),
    "bf16-dpo-job": partial(_job, "dpo", 3, bfloat16=True),
    "grpo-step": partial(_grpo, 12, [1, 4], 5),
    "grpo-step-long": partial(_grpo, 256, [4], 2),
    "distill-step": _distillation,
    "distill-lora-step": partial(_distillation, lora=True),
    "bf16-distill-step": partial(_distillation, bfloat16=True),
    "bf16-distill-lora-step": partial(_distillation, lora=True, bfloat16=True),
    "first-token": _first_token,
    "time-to-loss": _time_to_loss,
    "adamw": _adamw,
    "decode-1": partial(_decoding, "124M", 1),
    "decode-8": partial(_decoding, "124M", 8),
    "llama-decode-1": partial(_decoding, "SmolLM2-135M", 1),
    "llama-decode-8": partial(_decoding, "SmolLM2-135M", 8),
    "hybrid-decode": partial(_decoding, "Qwen3.5 150M", 1),
    "hybrid-decode-8": partial(_decoding, "Qwen3.5 150M", 8),
    "int8-1": partial(_quantized, "int8", "SmolLM2-135M", 1, 8, 64),
    "int8-8": partial(_quantized, "int8", "SmolLM2-135M", 8, 8, 64),
    "int8-prompt": partial(_quantized, "int8", "SmolLM2-135M", 1, 512, 0),
    "int8-360M-1": partial(_quantized, "int8", "SmolLM2-360M", 1, 8, 64),
    "int8-360M-8": partial(_quantized, "int8", "SmolLM2-360M", 8, 8, 64),
    "int8-360M-prompt": partial(_quantized, "int8", "SmolLM2-360M", 1, 512, 0),
    "int4-360M-1": partial(_quantized, "int4", "SmolLM2-360M", 1, 8, 64),
    "int4-360M-8": partial(_quantized, "int4", "SmolLM2-360M", 8, 8, 64),
    "int4-360M-prompt": partial(_quantized, "int4", "SmolLM2-360M", 1, 512, 0),
    "lambada": _lambada,
    "dp2": _data_parallel,
    "preprocess": _preprocess,
}
