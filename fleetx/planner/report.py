"""Estimates as text and as JSON."""

import math
import shlex
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from fleetx.common.console import table
from fleetx.common.errors import counted
from fleetx.common.launcher import LAUNCHER
from fleetx.common.machine import in_units
from fleetx.planner.candidates import Candidate
from fleetx.planner.remedies import Remedy, remedies
from fleetx.planner.search import Estimate, Ranking, devices_that_fit
from fleetx.planner.workload import Workload

_TIME_UNITS = {"years": 365 * 86400, "days": 86400, "h": 3600, "min": 60, "s": 1, "ms": 1e-3}
_HEADER = (
    *("", "dp", "sharding", "mp", "pp", "sep", "micro", "recompute", "peak", "weights", "grads"),
    *("optim", "activ", "other", "bubble", "sent", "step", "tokens/s", "MFU", "finish"),
)


def duration(seconds: float) -> str:
    unit = next((unit for unit, length in _TIME_UNITS.items() if seconds >= 2 * length), "ms")
    count = seconds / _TIME_UNITS[unit]
    return f"{count:,.{0 if count >= 100 else 1 if count >= 10 else 2}f} {unit}"


def peak_in_words(estimate: Estimate) -> str:
    parts = ", ".join(f"{name} {size / 2**30:,.2f}" for name, size in estimate.memory.items())
    offloaded = f", with {in_units(estimate.host)} on its host" if estimate.host else ""
    return f"{estimate.peak / 2**30:,.2f} GiB per device ({parts}){offloaded}"


def remedies_in_words(found: list[Remedy], written: dict[str, Any]) -> list[str]:
    """`written` has the keys of the file and the overrides, before they are resolved."""
    lines = []
    for remedy in found:
        estimate, title = remedy.estimate, ", ".join(remedy.names)
        offloaded = f" and {in_units(estimate.host)} on the host" if estimate.host else ""
        costs = f"{in_units(estimate.peak)}{offloaded}, {duration(estimate.seconds)} per step"
        arguments = shlex.join(["-o", *_as_overrides(remedy.overrides(written))])
        lines += ["", f"  {title[0].upper()}{title[1:]}: {costs}", f"    {arguments}"]
    if any("Model.lora.rank" in change.keys for remedy in found for change in remedy.changes):
        lines += ["", "With LoRA, also raise the learning rate about tenfold."]
    return lines


@dataclass(frozen=True)
class Report:
    work: Workload
    devices: int
    ranking: Ranking
    written: dict[str, Any]  # the keys of the file and the overrides, before they are resolved
    arguments: list[str]  # for `train`: the file, and then the overrides

    def as_json(self) -> list[dict[str, Any]]:
        return [
            {
                **asdict(x.candidate.degrees),
                "sharding_stage": x.candidate.zero_stage,
                "sequence_parallel": x.candidate.sequence_parallel,
                "micro": x.candidate.micro,
                "recompute": x.candidate.recompute,
                "peak_gib": x.peak / 2**30,
                **{f"{name}_gib": size / 2**30 for name, size in x.memory.items()},
                "host_gib": x.host / 2**30,
                "bubble": x.bubble,
                "bytes_per_step": round(x.sent),
                "step_seconds": x.seconds,
                "tokens_per_s": self.work.tokens_per_second(x.seconds),
                "mfu": self.work.mfu(x.seconds, self.devices),
                "finish_seconds": self.work.steps and self.work.steps * x.seconds,
                "overrides": _as_overrides(x.candidate.keys(self.work.batch)),
                "command": self._command(x.candidate),
            }
            for x in self.ranking.best
        ]

    def as_text(self) -> str:
        best, ranking = list(enumerate(self.ranking.best, 1)), self.ranking
        rows = [[*_HEADER], *([str(number), *self._cells(x)] for number, x in best)]
        if self.work.offloads:
            hosts = ["host", *(f"{x.host / 2**30:,.1f}" for x in ranking.best)]
            for row, host in zip(rows, hosts, strict=True):
                row.insert(_HEADER.index("bubble"), host)
        is_spread = self.devices > self.work.device.per_node
        return "\n".join(
            [
                *self._premises(),
                f"{ranking.fitting:,} of {ranking.valid:,} layouts fit. Sizes are GiB on the "
                "fullest device, and all figures are estimates.",
                "",
                table(rows, justify="right"),
                "",
                "Run on each node, with the first node's address:" if is_spread else "Run:",
                table([(str(number), self._command(x.candidate)) for number, x in best]),
                *self._advice(),
            ]
        )

    def shortage(self, memory_among: Callable[[int], float]) -> str:
        """Where the memory goes, and what would fit."""
        work, smallest = self.work, self.ranking.smallest
        enough = devices_that_fit(work, self.devices, memory_among)
        more = (
            f"The run as it is would fit on {enough:,} devices."
            if enough
            else "No number of these devices is enough for the run as it is."
        )
        if smallest is None:
            cause = f"none divides this model and its global batch of {work.batch:,}"
            return "\n".join([*self._premises(), f"No layout fits: {cause}. {more}"])
        total = f"No layout fits: the smallest takes {in_units(smallest.peak)} per device"
        if smallest.host:
            total += f", and {in_units(smallest.host)} on its host"
        parts = [
            (name, f"{size / 2**30:,.2f} GiB", f"{size / smallest.peak:.0%}")
            for name, size in smallest.memory.items()
        ]
        lines = [*self._premises(), f"{total}. {more}", "", table(parts, "right", indent=2), ""]
        devices = "this device" if self.devices == 1 else f"these {self.devices:,} devices"
        if not (found := remedies(work, self.devices)):
            return "\n".join([*lines, f"No change of settings makes it fit on {devices}."])
        lines.append(f"On {devices}, it fits with one of these. Add the arguments to your command.")
        return "\n".join([*lines, *remedies_in_words(found, self.written)])

    def _advice(self) -> list[str]:
        work = self.work
        has_bfloat16 = work.device.is_gpu and "bfloat16" in work.device.narrow_types
        if work.precision.matmuls == "bfloat16" or not has_bfloat16:
            return []
        gain = "is as fast as float16, and needs no loss scaling"
        if not work.precision.is_mixed:
            gain = "makes matmuls faster, and takes half the memory for activations"
        keys = "" if work.precision.is_mixed else "Engine.mix_precision.enable=true "
        return ["", f"bfloat16 {gain}. For it, add -o {keys}Engine.mix_precision.dtype=bfloat16"]

    def _premises(self) -> list[str]:
        work, device = self.work, self.work.device
        steps = f", {self.work.steps:,} steps" if self.work.steps else ""
        nodes = -(-self.devices // device.per_node)
        links = f", {device.link / 1e9:g} GB/s within a node" if self.devices > 1 else ""
        if nodes > 1:
            links += f", {device.network / 1e9:g} GB/s between the {nodes:,} nodes"
        samples = f"{work.batch:,} x {work.length:,} tokens"
        if rollouts := work.rollouts:
            samples = f"{work.batch:,} prompts of {rollouts.prompt:,} tokens, each with "
            samples += counted(rollouts.completions, "completion")
            samples += f" of up to {rollouts.new_tokens:,}"
        adapter = ""
        if lora := work.config.model.lora:
            adapter = f"LoRA on a base in {lora.base_type}, " if lora.base_type else "LoRA, "
        if teacher := work.teacher:
            size = f"{teacher.spec.parameter_count() / 1e6:,.1f}M"
            adapter += f"a teacher of {size} in {teacher.weight_type}, "
        is_known = work.offloads and math.isfinite(device.host_memory)
        host = f" and {in_units(device.host_memory)} of its host's" if is_known else ""
        return [
            f"{work.spec.parameter_count() / 1e6:,.1f}M parameters in {work.precision.matmuls}, "
            f"{adapter}batches of {samples}{steps}",
            f"{self.devices:,} x {device.name}: {in_units(device.memory)}{host}, "
            f"{work.peak_flops / 1e12:.3g} TFLOP/s{links}",
        ]

    def _cells(self, estimate: Estimate) -> list[str]:
        candidate, degrees = estimate.candidate, estimate.candidate.degrees
        sizes = [estimate.peak, *estimate.memory.values()]
        return [
            f"{degrees.dp}" + (f" (ep {degrees.ep})" if degrees.ep > 1 else ""),
            f"{degrees.sharding}"
            + (f" ZeRO-{candidate.zero_stage}" if candidate.zero_stage else ""),
            f"{degrees.mp}" + (" seq" if candidate.sequence_parallel else ""),
            f"{degrees.pp}" + (f" x {degrees.virtual}" if degrees.virtual > 1 else ""),
            str(degrees.sep),
            str(candidate.micro),
            candidate.recompute or "no",
            *(f"{size / 2**30:.{1 if estimate.peak > 10 * 2**30 else 2}f}" for size in sizes),
            f"{estimate.bubble:.0%}",
            f"{estimate.sent / 2**30:,.{1 if estimate.sent > 10 * 2**30 else 2}f}",
            duration(estimate.seconds),
            f"{float(f'{self.work.tokens_per_second(estimate.seconds):.3g}'):,.0f}",
            f"{self.work.mfu(estimate.seconds, self.devices):.0%}",
            duration(self.work.steps * estimate.seconds) if self.work.steps else "-",
        ]

    def _command(self, candidate: Candidate) -> str:
        changes = candidate.overrides(self.work.batch, self.written)
        file, *overrides = [*self.arguments, *_as_overrides(changes)]
        arguments = shlex.join(["-c", file, *(["-o", *overrides] if overrides else [])])
        command = f"fleetx train {arguments}"
        return f"{self._launcher()} {command}" if self.devices > 1 else command

    def _launcher(self) -> str:
        device = self.work.device
        ranks, nodes = min(device.per_node, self.devices), self.devices // device.per_node
        hosts = f" --nnodes {nodes} --master FIRST_NODE:8090" if nodes > 1 else ""
        if device.is_gpu:
            return f"{LAUNCHER}{hosts} --devices {','.join(map(str, range(ranks)))}"
        return f"{LAUNCHER}{hosts or ' --host 127.0.0.1'} --nproc_per_node {ranks}"


def _as_overrides(keys: dict[str, Any]) -> list[str]:
    return [f"{key}={str(value).lower()}" for key, value in keys.items()]
