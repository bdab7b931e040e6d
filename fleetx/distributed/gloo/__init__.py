"""Lets fleet run on CPUs, by filling the gaps of Paddle's Gloo back end.

This is the only code that replaces a name in Paddle, and it is never installed on a GPU.
"""

import functools
import os
import pkgutil
import socket

import paddle
import psutil
from paddle.base import core

from fleetx.common.errors import InputError
from fleetx.common.machine import master_address
from fleetx.distributed.gloo.process_group import ProcessGroup

# What we replace or call, and the callers of the private methods that ProcessGroup supplies.
_PIPELINE = "paddle.distributed.fleet.meta_parallel.pp_utils.p2p_communication"
_PRIVATE_NAMES = [
    "paddle.base.core:ProcessGroupGloo.create",
    "paddle.base.core:TCPStore",
    "paddle.distributed.collective:_new_process_group_impl",
    "paddle.distributed.communication.batch_isend_irecv:_coalescing_manager",
    f"{_PIPELINE}:_send_on_calc_stream",
    f"{_PIPELINE}:_recv_on_calc_stream",
    f"{_PIPELINE}:_partial_allgather_op",
]


@functools.cache
def install() -> None:
    """Call before `fleet.init`."""
    require_private_names()
    address = _own_address()
    os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"
    # The default store aborts its process if a client leaves just as it closes, after a good run.
    paddle.set_flags({"FLAGS_tcp_store_using_libuv": False})
    # Gloo would take the address of the host's name, which is often the loopback's.
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    create = functools.partial(ProcessGroup, core.ProcessGroupGloo.create, address)
    core.ProcessGroupGloo.create = staticmethod(create)
    paddle.distributed.ParallelEnv._device_id = 0  # PipelineLayer reads it


def require_private_names() -> None:
    for name in _PRIVATE_NAMES:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            raise InputError(
                f"Paddle {paddle.__version__} has no {name.replace(':', '.')}, which fleetx needs "
                "to run several ranks on CPUs; install paddlepaddle==3.3.1"
            ) from None


def _own_address() -> str:
    """The address from which this host reaches the first rank."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect(master_address())  # chooses a route, and sends nothing
        return str(probe.getsockname()[0])
