"""Chooses the device and joins the other ranks."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import paddle
import paddle.distributed as dist

from fleetx import __version__
from fleetx.common.console import hush_libraries, log
from fleetx.common.errors import InputError
from fleetx.common.machine import (
    allow_more_open_files,
    is_first_rank,
    keep_freed_memory,
    master_address,
    own_rank,
    world_size,
)
from fleetx.common.signals import terminate_quietly, terminate_with_parent
from fleetx.config import Config
from fleetx.config.fields import flattened
from fleetx.config.parallel import Degrees, is_sequence_parallel, listed_chunk_sizes, zero_stage
from fleetx.distributed import gloo, topology
from fleetx.distributed.collectives import Group
from fleetx.distributed.control.agreement import agree
from fleetx.distributed.control.failures import sharing_failures
from fleetx.distributed.control.plane import ControlPlane
from fleetx.distributed.control.rendezvous import meet
from fleetx.distributed.control.watchdog import watching
from fleetx.distributed.device import choose_device, make_deterministic, on_gpu
from fleetx.distributed.mesh import Layout

_planes: list[ControlPlane] = []  # a process has one, for all its commands
# Hosts may mount files in different places, so the ranks compare what they read there instead.
_PATHS = {"input_dir", "eval_path", "output_dir", "ckpt_dir"}
_PATHS |= {"pretrained", "tokenizer", "chat_template"}


@contextmanager
def started(config: Config, watches_one_process: bool = False) -> Iterator[Layout]:
    """Within this block, a failure or a stall of one rank ends all."""
    control = _connect(config)
    if control.size == 1 and not watches_one_process:
        yield _join(config, control)
        return
    with sharing_failures(control), watching(control, config.distributed.stall_timeout, on_gpu()):
        yield _join(config, control)
        control.leave("end")  # else a rank that is done would count as lost


def start(config: Config) -> Layout:
    """For callers that keep the layout beyond one command."""
    with started(config) as layout:
        return layout


def _connect(config: Config) -> ControlPlane:
    hush_libraries()
    choose_device(config.global_.device)
    if (ranks := Degrees.of(config).ranks) != world_size():
        raise InputError(
            f"the configuration was read for {ranks} ranks, but this launch has {world_size()}"
        )
    if not on_gpu():
        keep_freed_memory()
    elif config.global_.deterministic:
        make_deterministic()
    if ranks == 1:
        return ControlPlane()
    if not is_first_rank():
        log.setLevel(logging.WARNING)
    if not _planes:
        _planes.append(_meet(config.distributed.start_timeout))
    return _planes[0]


def _meet(seconds: float) -> ControlPlane:
    terminate_quietly()  # the launcher ends all ranks when one fails, whose error must come last
    if "PADDLE_LOG_DIR" in os.environ:  # the launcher's ranks would outlive it
        terminate_with_parent()
    allow_more_open_files()  # Paddle's store has a connection to each rank
    host, port = master_address()
    if dist.is_initialized():  # by the user's program, so Paddle's store has that port
        with socket.socket() as probe:
            probe.bind(("", 0))
            world = Group(own_rank(), world_size(), dist.get_group(0))
            port = int(world.all_gather(paddle.to_tensor([probe.getsockname()[1]]))[0].item())
    return meet(host, port, own_rank(), world_size(), seconds)


def _join(config: Config, control: ControlPlane) -> Layout:
    layout, model, sharding = Layout(), config.model, config.distributed.sharding
    if control.size > 1:
        agree(control, "the configuration", _settings(config))
        if not on_gpu():
            gloo.install()
        layout = topology.join(Degrees.of(config))
    return replace(
        layout,
        zero_stage=zero_stage(config),
        sequence_parallel=is_sequence_parallel(config),
        chunk_sizes=listed_chunk_sizes(config),
        recompute=model.recompute_granularity if model.use_recompute else None,
        no_recompute_layers=frozenset(model.no_recompute_layers),
        overlaps_gradients=sharding.reduce_overlap,
        overlaps_weights=sharding.broadcast_overlap,
        control=control,
    )


def _settings(config: Config) -> dict[str, Any]:
    """What must be equal on all ranks."""
    return {
        "fleetx's version": __version__,
        "Paddle's version": paddle.__version__,
        "the device": "a GPU" if on_gpu() else "a CPU",
    } | {
        key: "set" if key.rpartition(".")[2] in _PATHS else value
        for key, value in flattened(config.as_dict()).items()
        if not key.startswith("Profiler.")  # it may be on for one rank alone
    }
