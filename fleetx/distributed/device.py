"""Whether this process computes on a GPU."""

import paddle

from fleetx.common.errors import InputError
from fleetx.common.machine import thread_count


def on_gpu() -> bool:
    return bool(paddle.device.get_device().startswith("gpu"))


def wants_gpu(wish: str) -> bool:
    has_gpu = paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count() > 0
    if wish == "gpu" and not has_gpu:
        cause = "no GPU is visible" if paddle.is_compiled_with_cuda() else "Paddle is a CPU build"
        raise InputError(f"Global.device is gpu, but {cause}; pass -o Global.device=auto")
    return has_gpu and wish != "cpu"


def choose_device(wish: str) -> None:
    if wants_gpu(wish):
        paddle.device.set_device("gpu")  # the one that the launcher gave this rank
        return
    paddle.device.set_device("cpu")
    paddle.base.core.set_num_threads(thread_count())
