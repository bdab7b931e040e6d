"""Writes what a bug report needs: the GPU, the versions, and the self-check of each op."""

import platform
import sys
from pathlib import Path

import paddle

from fleetx import __version__
from fleetx.common.signals import terminate_with_parent
from fleetx.distributed.device import choose_device
from fleetx.ops import gpu
from fleetx.ops.self_check import check_model_ops, check_optimizer_ops


def describe(matmuls: str, weights: str) -> str:
    cuda, version, (major, minor) = paddle.device.cuda, paddle.version, gpu.capability()
    memory = cuda.get_device_properties().total_memory / 2**30
    verdicts = check_model_ops(matmuls) + check_optimizer_ops(weights)
    width = max(len(verdict.op) for verdict in verdicts)
    return "\n".join(
        [
            "Machine:",
            f"  {cuda.device_count()} x {cuda.get_device_name()}, sm_{major}{minor}, "
            f"{memory:.0f} GiB",
            f"  Paddle {paddle.__version__} for CUDA {version.cuda()}, cuDNN {version.cudnn()} and "
            f"NCCL {version.nccl()}",
            f"  fleetx {__version__}, Python {platform.python_version()}, {platform.platform()}",
            "",
            f"Each fused op against its reference, in {matmuls}:",
            *(
                f"  {x.op:<{width}}  {x.text}" + "; training replaces it" * x.has_failed
                for x in verdicts
            ),
        ]
    )


if __name__ == "__main__":
    terminate_with_parent()
    choose_device("gpu")
    Path(sys.argv[1]).write_text(describe(*sys.argv[2:]), "utf-8")
