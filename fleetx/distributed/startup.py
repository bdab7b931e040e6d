"""Chooses the device and joins the other ranks."""

import logging
from dataclasses import replace

from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.common.machine import is_first_rank, keep_freed_memory, world_size
from fleetx.config import Config
from fleetx.config.parallel import Degrees
from fleetx.distributed import gloo, topology
from fleetx.distributed.device import choose_device, on_gpu
from fleetx.distributed.layout import Layout


def start(config: Config) -> Layout:
    logging.getLogger().setLevel(logging.WARNING)  # Paddle's import lets every library talk
    choose_device(config.global_.device)
    degrees = Degrees.of(config)
    if degrees.ranks != world_size():
        raise InputError(
            f"the configuration was read for {degrees.ranks} ranks, but this launch has "
            f"{world_size()}"
        )
    sharding = config.distributed.sharding
    stage = sharding.sharding_stage if degrees.sharding > 1 else 0
    if not on_gpu():
        keep_freed_memory(also_huge=stage < 2)  # these stages free whole tables in every pass
    if degrees.ranks == 1:
        return Layout()
    if not is_first_rank():
        log.setLevel(logging.WARNING)
    if not on_gpu():
        gloo.install()
    return replace(
        topology.join(degrees),
        sharding_stage=stage,
        sequence_parallel=config.model.sequence_parallel and degrees.mp > 1,
        overlaps_gradients=sharding.reduce_overlap or sharding.comm_overlap,
        overlaps_weights=sharding.broadcast_overlap,
        fuses_gradients=config.optimizer.tensor_fusion,
    )
