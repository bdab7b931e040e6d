"""The loss, a module's terms and predictions, the speed, and the profiler.

Each rank adds up its own as device tensors. Only a report reads them, and so waits for a GPU.
"""

import io
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.common.machine import peak_resident_bytes
from fleetx.config.data_section import Split
from fleetx.config.schema import ProfilerConfig
from fleetx.data.batching import Share
from fleetx.distributed.balance import Balance
from fleetx.distributed.device import on_gpu
from fleetx.distributed.mesh import Layout
from fleetx.engine.module import Losses, Module
from fleetx.engine.reporting.records import OWN_FIELDS, Record
from fleetx.planner.devices import peak_tflops


class Metrics:
    """This rank's terms and predictions, of any number of batches."""

    def __init__(self) -> None:
        # Of each micro-batch: its first sample, its rows, and whether they count.
        self._predictions: list[tuple[int, Tensor, Tensor | bool]] = []
        self._sums: dict[str, Tensor] = {}
        self._counts: dict[str, Tensor | float] = {}
        self.loads: dict[str, Tensor] = {}  # each expert's tokens, by router
        self.spared = np.zeros(2, np.int64)  # the sum of `Losses.spared`

    def merge(self, other: "Metrics") -> None:
        self._predictions += other._predictions
        for name, total in other._sums.items():
            self._add_term(name, total, other._counts[name])
        self._add_loads(other.loads)
        self.spared += other.spared

    def take_reports(self, module: Module) -> None:
        for name, values in module.reported.items():
            self._add_term(name, paddle.full([], math.fsum(values), "float64"), len(values))
        module.reported.clear()

    def as_json(self) -> dict[str, Any]:
        """For `reduce_ranks`."""
        return {
            "terms": [
                (name, x.item(), float(self._counts[name])) for name, x in self._sums.items()
            ],
            "rows": [(first, rows.tolist()) for first, rows, valid in self._predictions if valid],
            "loads": {layer_name: counts.tolist() for layer_name, counts in self.loads.items()},
            "spared": self.spared.tolist(),
        }

    def _add_term(self, name: str, total: Tensor, count: Tensor | float) -> None:
        if name in OWN_FIELDS:
            raise InputError(f"a module's term cannot be called {name}; that name is reserved")
        self._sums[name] = self._sums[name] + total if name in self._sums else total
        self._counts[name] = self._counts.get(name, 0) + count

    def _add_loads(self, loads: dict[str, Tensor]) -> None:
        for layer_name, counts in loads.items():
            earlier = self.loads.get(layer_name)
            self.loads[layer_name] = counts if earlier is None else earlier + counts


class BatchMetrics(Metrics):
    """Those of one batch, with this rank's part of its summed loss and of its count of targets."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self._layout, self._losses, self._count = layout, [paddle.zeros([])], 0

    def add(self, losses: Losses, share: Share) -> None:
        if self._layout.mp.rank > 0 or not share.counts:  # tensor-parallel ranks have one loss
            return
        self._losses.append(losses.total.detach().astype("float32").reshape([]))
        self._count += losses.count
        self.spared += losses.spared
        for name, value in losses.terms.items():
            value = value if isinstance(value, Tensor) else paddle.full([], float(value), "float64")
            self._add_term(name, value.detach().astype("float64").reshape([]), losses.count)
        if self._layout.sep.rank == 0 and losses.predictions is not None:
            self._predictions.append((share.samples.start, losses.predictions.detach(), True))

    def add_balance(self, found: Balance, share: Share) -> None:
        if not share.counts:
            return
        self._add_loads(found.loads)  # tensor-parallel ranks repeat them, which changes no share
        for total, count in found.losses if self._layout.mp.rank == 0 else ():
            self._add_term("balance_loss", total.astype("float64"), count)

    def loss_and_count(self) -> Tensor:
        total = paddle.stack(self._losses).astype("float64").sum(keepdim=True)
        return paddle.concat([total, paddle.full([1], self._count, "float64")])

    def discard_unless(self, valid: Tensor) -> None:
        """It does not read the scalar `valid`, since that would make the host wait for a GPU."""
        self._predictions = [(first, rows, valid) for first, rows, _ in self._predictions]
        for name, total in self._sums.items():
            self._sums[name] = paddle.where(valid, total, paddle.zeros_like(total))
            self._counts[name] = valid.astype("float64") * self._counts[name]


@dataclass(frozen=True)
class StepResult:
    """Device tensors, equal on all ranks."""

    sums: Tensor  # the summed loss, the count of targets, and 1 if the update was skipped
    grad_norm: Tensor
    skipped_in_a_row: Tensor
    metrics: Metrics  # only this rank's


class TrainingMetrics:
    """Of the steps since the last report."""

    def __init__(
        self, module: Module, flops_per_token: float | None, unreported_sums: Sequence[float]
    ) -> None:
        self._module, self._flops_per_token = module, flops_per_token
        has_mfu = on_gpu() and module.precision.is_mixed
        gpu_name = paddle.device.cuda.get_device_name() if has_mfu else ""
        self._peak_tflops = peak_tflops(gpu_name)
        self._reset(list(unreported_sums))

    def _reset(self, sums: list[float]) -> None:
        self.sums, self._metrics = paddle.to_tensor(sums, "float64"), Metrics()
        self._steps, self._tokens, self._started = 0, 0, time.perf_counter()

    def add(self, result: StepResult, tokens: int) -> None:
        self.sums = self.sums + result.sums
        self._steps += 1
        self._tokens += tokens + self._module.generated_tokens
        self._metrics.take_reports(self._module)
        self._metrics.merge(result.metrics)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keeps evaluation and saving out of the speed."""
        self.sums.tolist()  # waits for the steps that a GPU still has queued
        start = time.perf_counter()
        yield
        self._started += time.perf_counter() - start

    def take_record(self, step: int) -> Record:
        """All ranks call this."""
        loss, count, skipped = self.sums.tolist()
        seconds, layout = time.perf_counter() - self._started, self._module.layout
        rate = self._tokens / seconds
        peak = paddle.device.cuda.max_memory_allocated() if on_gpu() else peak_resident_bytes()
        peak, computed, terms, rows = layout.control.decide(
            f"the report of step {step}",
            lambda: self._metrics.as_json() | {"peak": peak},
            lambda parts: (max(x["peak"] for x in parts), _computed(parts), *reduce_ranks(parts)),
        )
        loss = loss / count if count else math.nan
        record = {
            "loss": loss if self._module.reports_loss else None,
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
            record["tflops"] = rate * computed * self._flops_per_token / layout.world.size / 1e12
            if self._peak_tflops:
                record["mfu"] = record["tflops"] / self._peak_tflops
        record |= terms
        if rows:
            record |= module_metrics(self._module, "train", np.array(rows))
        self._reset([0.0] * 3)
        return record


def _computed(parts: list[dict[str, Any]]) -> float:
    """The share of all ranks' tokens."""
    spared, tokens = np.sum([part["spared"] for part in parts], 0).tolist()
    return 1 - spared / max(tokens, 1)


def reduce_ranks(parts: list[dict[str, Any]]) -> tuple[dict[str, float], list[Any]]:
    """Over all ranks: each term's mean, and the predictions in the order of the samples."""
    totals: dict[str, Any] = {}
    for name, *pair in (term for part in parts for term in part["terms"]):
        totals[name] = totals.get(name, 0) + np.array(pair)
    means = {name: float(total / count) for name, (total, count) in totals.items() if count}
    loads: dict[str, Any] = {}
    for layer_name, counts in (item for part in parts for item in part["loads"].items()):
        loads[layer_name] = loads.get(layer_name, 0) + np.array(counts)
    if loads:  # of any expert in any block, against an even share
        shares = np.concatenate([counts / counts.mean() for counts in loads.values()])
        means |= {"max_expert_load": float(shares.max()), "min_expert_load": float(shares.min())}
    ordered = sorted((item for part in parts for item in part["rows"]), key=lambda x: x[0])
    return means, [row for _, rows in ordered for row in rows]


def module_metrics(module: Module, split: Split, predictions: np.ndarray) -> dict[str, float]:
    """As Python's own numbers, which JSON takes."""
    metrics = module.metrics(split, predictions)
    return {name: x.item() if hasattr(x, "item") else x for name, x in metrics.items()}


@contextmanager
def profiling(config: ProfilerConfig, rank: int) -> Iterator[Callable[[], None]]:
    """Profiles the steps in `Profiler.scheduler`. Yields the function to call after each step."""
    if not config.enable:
        yield lambda: None
        return
    folder = Path(config.profiler_log).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    export = paddle.profiler.export_chrome_tracing(str(folder), f"rank{rank}")
    recorded = []

    def on_trace(profiler: paddle.profiler.Profiler) -> None:
        export(profiler)
        views = paddle.profiler.SummaryView
        brief = [views.OverView, views.OperatorView, views.KernelView, views.UDFView]
        with redirect_stdout(io.StringIO()) as tables:
            profiler.summary(op_detail=config.detailed, views=None if config.detailed else brief)
        log.info(f"{tables.getvalue().rstrip()}\nprofile written to {folder}")
        recorded.append(True)

    with paddle.profiler.Profiler(
        scheduler=tuple(config.scheduler),
        on_trace_ready=on_trace,
        record_shapes=config.detailed,
        profile_memory=config.detailed,
    ) as profiler:
        yield profiler.step
    if not recorded:
        log.warning("the run ended before Profiler.scheduler's first step, so there is no profile")
