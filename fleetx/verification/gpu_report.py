"""Writes what a bug report needs: the GPU, the versions, and the self-check of each op."""

import json
import platform
import sys
from pathlib import Path

import paddle

from fleetx import __version__
from fleetx.common.console import table
from fleetx.common.signals import terminate_with_parent
from fleetx.distributed.device import choose_device
from fleetx.ops import gpu
from fleetx.ops.gpu.self_check import Sizes, check_model_ops, check_optimizer_ops


def describe(matmuls: str, weights: str, sizes: Sizes) -> str:
    cuda, version, (major, minor) = paddle.device.cuda, paddle.version, gpu.capability()
    memory = cuda.get_device_properties().total_memory / 2**30
    verdicts = check_model_ops(matmuls, sizes) + check_optimizer_ops(weights)
    rows = [(x.op, f"{x.text}; training replaces it" if x.has_failed else x.text) for x in verdicts]
    return "\n".join(
        [
            "Machine:",
            f"  {cuda.device_count()} x {cuda.get_device_name()}, sm_{major}{minor}, "
            f"{memory:.0f} GiB",
            f"  Paddle {paddle.__version__} for CUDA {version.cuda()}, cuDNN {version.cudnn()} and "
            f"NCCL {version.nccl()}",
            f"  fleetx {__version__}, Python {platform.python_version()}, {platform.platform()}",
            "",
            f"Each fused op against its reference, in {matmuls}, with {sizes}:",
            table(rows, indent=2),
        ]
    )


if __name__ == "__main__":
    terminate_with_parent()
    choose_device("gpu")
    path, matmuls, weights, sizes = sys.argv[1:]
    Path(path).write_text(describe(matmuls, weights, Sizes(**json.loads(sizes))), "utf-8")
