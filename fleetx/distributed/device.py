"""The device that this process computes on."""

import os

import paddle

from fleetx.common.errors import InputError
from fleetx.common.machine import rank_memory, resident_bytes, thread_count
from fleetx.distributed.control.plane import ControlPlane


def on_gpu() -> bool:
    return paddle.device.get_device() != "cpu"


def lack_of_gpus() -> str | None:
    if not paddle.is_compiled_with_cuda():
        return "Paddle is a CPU build"
    return None if paddle.device.cuda.device_count() else "no GPU is visible"


def choose_device(wish: str) -> None:
    if wish == "gpu" and (cause := lack_of_gpus()):
        raise InputError(f"Global.device is gpu, but {cause}; pass -o Global.device=auto")
    if wish != "cpu" and not lack_of_gpus():
        _turn_off_tf32()
        paddle.device.set_device("gpu")  # the one that the launcher gave this rank
        return
    paddle.device.set_device("cpu")
    paddle.base.core.set_num_threads(thread_count())


def _turn_off_tf32() -> None:
    """It rounds the inputs of float32 matmuls to 10 bits, and Paddle 3.2 has it on."""
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # for all of NVIDIA's libraries, when they start
    # The user's program may have started them already.
    paddle.base.core.set_cublas_switch(False)
    paddle.base.core.set_cudnn_switch(False)


def make_deterministic() -> None:
    """Attention's and the embedding's gradients otherwise use atomic adds, in any order."""
    paddle.set_flags({"FLAGS_cudnn_deterministic": True, "FLAGS_embedding_deterministic": 1})
    os.environ.setdefault("NCCL_ALGO", "Ring")  # NCCL's own choice may differ between launches


def device_memory(control: ControlPlane) -> float:
    """The bytes of the rank that has least, so that all ranks decide alike."""
    if on_gpu():
        own = paddle.device.cuda.get_device_properties().total_memory
    else:
        own = rank_memory() + resident_bytes()
    return control.decide("the check of the memory", lambda: own, min)
