"""Makes the CPU wheel, with the plug-in, answer as Paddle's CUDA build would.

Only Paddle's names are replaced, so fleetx takes the very branches that it takes on a GPU.
"""

import ctypes
import os
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import paddle
from paddle.base import core
from paddle.distributed.fleet.meta_parallel.pp_utils import p2p_communication

from tests.simulated_gpu import build, fused_ops

NAME = "simulated"
card = SimpleNamespace(name="Simulated A100", capability=(8, 0), count=4, memory=16 << 30)
flags = {"FLAGS_cudnn_deterministic": False, "FLAGS_embedding_deterministic": 0}  # only CUDA has
plugin = ctypes.CDLL(str(Path(os.environ["SIMULATED_GPU"], build.LIBRARY)))


def counter(name):
    """`uploads`, `downloads` or `downloaded_bytes`, since the process began."""
    return ctypes.c_int64.in_dll(plugin, f"simulated_{name}").value


def install():
    assert paddle.__version__ == build.PADDLE_VERSION, "the device needs another version of Paddle"
    plugin.simulated_add_kernels()
    fused_ops.install(card)
    _answer_queries()
    _add_flags()
    _redirect_devices()
    _run_custom_ops_on_the_host()
    p2p_communication._coalescing_manager = _as_one_group


def _answer_queries():
    cuda = paddle.device.cuda
    cuda.device_count = lambda: card.count
    cuda.get_device_name = lambda: card.name
    cuda.get_device_capability = lambda *_: card.capability
    cuda.get_device_properties = lambda: SimpleNamespace(total_memory=card.memory)
    cuda.max_memory_allocated = lambda: 0
    amp = sys.modules["paddle.amp.auto_cast"]
    amp._is_custom_device_bfloat16_supported = lambda: card.capability >= (8, 0)

    def is_compiled_with_cuda():
        """Paddle's own callers would go on to CUDA's runtime, but for the choice of linear_v2."""
        caller = sys._getframe(1)
        is_paddles = caller.f_globals["__name__"].startswith("paddle.")
        return not is_paddles or caller.f_code.co_name == "linear"

    paddle.is_compiled_with_cuda = is_compiled_with_cuda


def _add_flags():
    set_flags = paddle.set_flags

    def with_gpu_flags(given):
        for name, value in given.items():
            if name in flags:
                assert type(value) is type(flags[name])
                flags[name] = value
            else:
                set_flags({name: value})

    paddle.set_flags = with_gpu_flags


def _redirect_devices():
    set_device = paddle.device.set_device
    paddle.device.set_device = lambda name: set_device(NAME if name == "gpu" else name)
    paddle.CUDAPinnedPlace = paddle.CPUPlace
    paddle.Tensor.cuda = lambda x, index, blocking: x._copy_to(
        paddle.CustomPlace(NAME, index), blocking
    )
    core.default_cuda_generator = lambda index: core.default_custom_device_generator(
        paddle.CustomPlace(NAME, index)
    )
    core.AnalysisConfig.enable_use_gpu = lambda config, _, index: config.enable_custom_device(
        NAME, index
    )


@contextmanager
def _as_one_group(*_):
    """Paddle groups a stage's sends and receives for NCCL, but not for a plug-in's library."""
    plugin.simulated_group_start()
    yield
    assert plugin.simulated_group_end() == 0, "a rank has ended"


def _run_custom_ops_on_the_host():
    """The optimizer's CPU build stands in for its CUDA build, which has the same arithmetic."""
    from fleetx.ops.runtime import native

    build_library, run = native.build_library, paddle._C_ops._run_custom_op
    native.build_library = lambda cuda: build_library(False)

    def on_host(value):
        if isinstance(value, list):
            return [on_host(item) for item in value]
        if not isinstance(value, paddle.Tensor):
            return value
        assert value.place.is_custom_place() and value.is_contiguous()
        memory = (ctypes.c_uint8 * (value.size * value.element_size())).from_address(
            value.data_ptr()
        )
        return paddle.from_dlpack(np.frombuffer(memory, np.uint8)).view(value.dtype)

    def run_on_host(op, *arguments):
        if paddle.device.get_device() == "cpu":
            return run(op, *arguments)
        results = run(op, *map(on_host, arguments))
        if op != "fleetx_sum_squares":
            return results
        return [paddle.full([1], np.from_dlpack(results[0])[0], "float64")]

    paddle._C_ops._run_custom_op = run_on_host
