"""What GPUs can do, for plans and the log's MFU."""

import re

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


def peak_tflops(name: str) -> float | None:
    """By the name that CUDA gives the GPU; None for an unknown one."""
    return next((v for kind, v in _PEAK_TFLOPS.items() if re.search(rf"\b{kind}\b", name)), None)
