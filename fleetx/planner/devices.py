"""The speeds and sizes of a cluster's devices."""

import platform
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from fleetx.common.machine import usable_cores
from fleetx.common.memory import rank_memory
from fleetx.planner.gpus import peak_tflops

CPU = "cpu"


@dataclass(frozen=True)
class Device:
    """Rates are per second and device. Links count one direction."""

    name: str
    memory: float  # bytes
    flops: float  # the peak for matmuls: of 16 bits on a GPU, of 32 on a CPU
    bandwidth: float  # bytes of its own memory
    link: float  # bytes to the devices of its node
    network: float  # bytes to other nodes
    per_node: int = 8
    float32_flops: float | None = None  # if that is less

    @property
    def is_gpu(self) -> bool:
        return self.name != CPU


# NVIDIA's figures for the 80 GB SXM GPUs, with one InfiniBand adapter for each, as in a DGX.
GPUS = {
    "A100": Device("A100", 80 * 2**30, 312e12, 2.0e12, 300e9, 25e9, float32_flops=156e12),
    "H100": Device("H100", 80 * 2**30, 989e12, 3.35e12, 450e9, 50e9, float32_flops=495e12),
}
_KIN = {"H100": "G?H[128]00|H20|G?B200", "A100": "A[18]00"}  # GPUs with NVLink, by their preset
_PCIE = 25e9
_CORE_BANDWIDTH, _CORE_LINK, _ETHERNET = 20e9, 4e9, 1.25e9


def cpu(per_node: int) -> Device:
    """A rank's share of this machine."""
    cores = usable_cores() / per_node
    return Device(
        CPU,
        rank_memory(per_node),
        cores * _core_flops(),
        cores * _CORE_BANDWIDTH,
        min(cores, 1) * _CORE_LINK,
        _ETHERNET / per_node,
        per_node,
    )


def gpu(name: str, memory: float, per_node: int) -> Device:
    """By the name that CUDA gives it. It counts as its kin, or an A100 on PCIe, at its own rate."""
    preset = next((GPUS[x] for x, kin in _KIN.items() if re.search(rf"\b({kin})\b", name)), None)
    like = preset or GPUS["A100"]
    scale = (peak_tflops(name) or like.flops / 1e12) * 1e12 / like.flops
    return replace(
        like,
        name=name,
        memory=memory,
        flops=like.flops * scale,
        float32_flops=(like.float32_flops or like.flops) * scale,
        link=like.link if preset and "PCIE" not in name.upper() else _PCIE,
        per_node=per_node,
    )


def own_gpu() -> Device | None:
    """This machine's first GPU."""
    query = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    with suppress(OSError, subprocess.SubprocessError, ValueError, IndexError):
        done = subprocess.run(query, capture_output=True, text=True, check=True, timeout=5)
        lines = done.stdout.splitlines()
        name, mebibytes = lines[0].rsplit(",", 1)
        return gpu(name, float(mebibytes) * 2**20, len(lines))
    return None


def _core_flops() -> float:
    """Two multiply-add units of the widest vectors, at about 2.8 GHz."""
    lanes = 8 if platform.machine() == "x86_64" else 4
    with suppress(OSError), Path("/proc/cpuinfo").open() as facts:
        lanes = 16 if re.search(r"\bavx512f\b", facts.read(1 << 13)) else lanes
    return 2 * 2 * lanes * 2.8e9
