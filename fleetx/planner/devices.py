"""The speeds and sizes of a cluster's devices."""

import math
import platform
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass, replace

from fleetx.common.machine import has_bfloat16, processor, rank_memory, usable_cores
from fleetx.config.precision import gpu_types

# NVIDIA's figures for dense 16-bit matmuls with float32 sums. The first match counts.
_PEAK_TFLOPS = {
    "B200": 2250,
    "H[128]00 NVL": 835,
    "H[18]00 PCIe": 756,
    "G?H[128]00": 989,
    "H20": 148,
    "A[18]00": 312,
    "A10": 125,
    "L40S": 362,
    "L4": 121,
    "V100-PCIE": 112,
    "V100": 125,
    "T4": 65,
    "RTX 4090$": 165,
    "RTX 3090$": 71,
}
CPU = "cpu"
_PCIE = 25e9


def peak_tflops(name: str) -> float | None:
    """By the name that CUDA gives the GPU; None for an unknown one."""
    return next((v for kind, v in _PEAK_TFLOPS.items() if re.search(rf"\b{kind}\b", name)), None)


@dataclass(frozen=True)
class Device:
    """Rates are per second and device. Links count one direction."""

    name: str
    memory: float  # bytes
    flops: float  # the peak for matmuls, in 16 bits if it has them
    float32_flops: float
    bandwidth: float  # bytes of its own memory
    link: float  # bytes to the devices of its node
    network: float  # bytes to other nodes
    per_node: int = 8
    matmul_share: float = 0.92  # of the peak, which large matmuls sustain
    attention_share: float = 0.92  # likewise for fused attention
    narrow_types: frozenset[str] = frozenset({"float16", "bfloat16"})  # that it may compute in
    # A GPU's share of its host, for offload.
    host_memory: float = math.inf
    host_bandwidth: float = 30e9
    host_link: float = _PCIE

    @property
    def is_gpu(self) -> bool:
        return self.name != CPU


# GiB; TFLOP/s of 16 bits, and of float32 without TF32; GB/s of the memory, the link and the
# network; the shares; and the GPUs that are like it. The rates are NVIDIA's figures. In a DGX each
# GPU has an InfiniBand adapter; others share one.
_PRESETS = {
    "A100": (80, 312, 19.5, 2000, 300, 25, 0.77, 0.62, "A[18]00"),
    "H100": (80, 989, 67, 3350, 450, 50, 0.65, 0.3, "G?H[18]00|H20"),
    "H200": (140, 989, 67, 4800, 450, 50, 0.65, 0.3, "G?H200"),
    "B200": (179, 2250, 75, 7700, 900, 50, 0.6, 0.18, "G?B200"),
    "L40S": (45, 362, 91.6, 864, 25, 25 / 8, 0.6, 0.45, "L40S?"),
    "RTX4090": (24, 165, 83, 1008, 25, 25 / 8, 0.85, 0.75, "RTX [34]090"),
}
GPUS = {
    name: Device(
        name,
        gib * 2**30,
        half * 1e12,
        full * 1e12,
        own * 1e9,
        link * 1e9,
        net * 1e9,
        matmul_share=matmul,
        attention_share=attention,
    )
    for name, (gib, half, full, own, link, net, matmul, attention, _) in _PRESETS.items()
}
_CORE_BANDWIDTH, _CORE_LINK, _ETHERNET = 20e9, 4e9, 1.25e9


def cpu(per_node: int) -> Device:
    """A rank's share of this machine."""
    cores = usable_cores() / per_node
    return Device(
        CPU,
        rank_memory(per_node),
        cores * _core_flops() * (2 if has_bfloat16() else 1),
        cores * _core_flops(),
        cores * _CORE_BANDWIDTH,
        min(cores, 1) * _CORE_LINK,
        _ETHERNET / per_node,
        per_node,
    )


def gpu(name: str, memory: float, per_node: int, capability: tuple[int, int]) -> Device:
    """By the name that CUDA gives it. It counts as its kin, or an A100 on PCIe, at its own rate."""
    kin = (x for x, (*_, pattern) in _PRESETS.items() if re.search(rf"\b({pattern})\b", name))
    preset = GPUS.get(next(kin, ""))
    like = preset or GPUS["A100"]
    scale = (peak_tflops(name) or like.flops / 1e12) * 1e12 / like.flops
    return replace(
        like,
        name=name,
        memory=memory,
        flops=like.flops * scale,
        float32_flops=like.float32_flops * scale,
        link=like.link if preset and "PCIE" not in name.upper() else _PCIE,
        per_node=per_node,
        narrow_types=gpu_types(capability),
    )


def own_gpu() -> Device | None:
    """This machine's first GPU."""
    fields = "--query-gpu=name,memory.total,compute_cap"
    query = ["nvidia-smi", fields, "--format=csv,noheader,nounits"]
    with suppress(OSError, subprocess.SubprocessError, ValueError, IndexError):
        done = subprocess.run(query, capture_output=True, text=True, check=True, timeout=5)
        lines = done.stdout.splitlines()
        name, mebibytes, capability = lines[0].rsplit(",", 2)
        major, minor = map(int, capability.split("."))
        return gpu(name, float(mebibytes) * 2**20, len(lines), (major, minor))
    return None


def _core_flops() -> float:
    """Two multiply-add units of the widest vectors, at about 2.8 GHz."""
    lanes = 8 if platform.machine() == "x86_64" else 4
    lanes = 16 if "avx512f" in " ".join(processor()).split() else lanes
    return 2 * 2 * lanes * 2.8e9
