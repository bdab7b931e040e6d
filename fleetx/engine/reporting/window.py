"""Measures the steps between two reports."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import paddle

from fleetx.common.memory import peak_resident_bytes
from fleetx.distributed.device import on_gpu
from fleetx.engine.findings import Findings, merged, module_metrics
from fleetx.engine.learner import StepResult
from fleetx.engine.module import Module
from fleetx.engine.reporting.records import Record
from fleetx.planner.cards import peak_tflops


class Window:
    def __init__(self, sums: list[float], module: Module) -> None:
        self._module, self._flops_per_token = module, module.flops_per_token()
        self.sums = paddle.to_tensor(sums, "float64")
        self._steps = self._tokens = 0
        is_mixed = on_gpu() and module.config.engine.mix_precision.enable
        self._peak_tflops = peak_tflops(paddle.device.cuda.get_device_name()) if is_mixed else None
        self._findings = Findings()
        self._started = time.perf_counter()

    def add(self, result: StepResult, tokens: int) -> None:
        self.sums = self.sums + result.sums
        self._steps += 1
        self._tokens += tokens
        self._findings.absorb(result.findings)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keeps evaluation and saving out of the speed."""
        self.sums.tolist()  # waits for the steps that a GPU still has queued
        start = time.perf_counter()
        yield
        self._started += time.perf_counter() - start

    def take(self, step: int) -> Record:
        loss, count, skipped = self.sums.tolist()
        seconds, layout = time.perf_counter() - self._started, self._module.layout
        rate = self._tokens / seconds
        peak = paddle.device.cuda.max_memory_allocated() if on_gpu() else peak_resident_bytes()
        peak, terms, rows = layout.control.decide(
            f"the report of step {step}",
            lambda: self._findings.own_part() | {"peak": peak},
            lambda parts: (max(part["peak"] for part in parts), *merged(parts)),
        )
        record = {
            "loss": loss / count if count else float("nan"),
            "found_inf": int(skipped),
            "tokens_per_s": rate,
            "ips_total": rate,
            "ips": rate / layout.data_ranks,
            "ips_per_device": rate / layout.world.size,
            "avg_batch_cost": seconds / self._steps,
            "speed": self._steps / seconds,
            "memory_gib": peak / 2**30,
        }
        if self._flops_per_token:
            record["tflops"] = rate * self._flops_per_token / layout.world.size / 1e12
            if self._peak_tflops:
                record["mfu"] = record["tflops"] / self._peak_tflops
        record |= terms
        if rows:
            record |= module_metrics(self._module, "train", np.array(rows))
        self._findings = Findings()
        self.sums, self._steps, self._tokens = paddle.zeros([3], "float64"), 0, 0
        self._started = time.perf_counter()
        return record
