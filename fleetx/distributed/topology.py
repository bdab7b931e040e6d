"""Joins the ranks under fleet, and reads this rank's groups from its topology."""

import contextlib
import functools
import io
import math
import os
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import paddle.distributed as dist
from paddle.distributed import fleet

from fleetx.common.errors import InputError
from fleetx.config.parallel import Degrees
from fleetx.distributed.collectives import Group
from fleetx.distributed.mesh import Layout

_EXPERT_AXES = ("data experts", "sharding experts")


@functools.cache
def join(degrees: Degrees) -> Layout:
    groups = _hybrid_groups(degrees)
    dp = _group(groups.get_data_parallel_group())
    layout = Layout(
        world=Group(dist.get_rank(), dist.get_world_size(), dist.get_group(0)),
        dp=dp,
        sharding=_group(groups.get_sharding_parallel_group()),
        mp=_group(groups.get_model_parallel_group()),
        pp=_group(groups.get_pipe_parallel_group()),
        replicas=dp,
        pipeline_ends=_pipeline_ends(groups),
        chunks_per_stage=degrees.virtual,
        hybrid_groups=groups,
    )
    if degrees.sep > 1:
        sep, replicas = groups.get_sep_parallel_group(), groups.get_dp_sep_parallel_group()
        layout = replace(layout, sep=_group(sep), replicas=_group(replicas))
    if degrees.ep == 1:
        return layout
    axes = {"dp": ["data"], "sharding": ["sharding"], "replicas": ["data", "sep"]}
    expert_axes = {name: _along(groups, degrees.ep, *own) for name, own in axes.items()}
    return replace(layout, ep=_along(groups, degrees.ep, *_EXPERT_AXES), expert_axes=expert_axes)


def sharers(layout: Layout, of_experts: bool) -> Group:
    """The ranks that hold a part or a copy of one matrix of a block. All ranks call this."""
    if layout.world.size == 1:
        return layout.world
    axes = ["data", "sharding", "sep", "model", *(() if of_experts else _EXPERT_AXES)]
    return _along(layout.hybrid_groups, layout.ep.size, *axes)


def _along(groups: Any, ep: int, *axes: str) -> Group:
    """This rank's group along axes of fleet's topology, from which `ep` has taken two more."""
    topology = groups.topology()
    sizes = {name: topology.get_dim(name) for name in topology.get_hybrid_group_names()}
    of_dp, split = math.gcd(ep, sizes["data"]), dict[str, int]()  # ZeRO's ranks give the rest
    taken = {"data": of_dp, "sharding": ep // of_dp}
    for name, size in sizes.items():
        split |= {name: size // taken.get(name, 1), f"{name} experts": taken.get(name, 1)}
    inner = [list(split).index(axis) for axis in axes if axis in split]
    grid = np.arange(dist.get_world_size()).reshape(list(split.values()))
    grid = np.moveaxis(grid, inner, range(-len(inner), 0))
    ranks = np.sort(grid.reshape(-1, math.prod(grid.shape[-len(inner) :])))
    return _own_among(tuple(map(tuple, ranks.tolist())))


@functools.cache
def _own_among(partition: tuple[tuple[int, ...], ...]) -> Group:
    """All ranks create every group, since fleet numbers them in order."""
    if len(partition[0]) in (1, dist.get_world_size()):
        return _group(dist.get_group(0)) if len(partition[0]) > 1 else Group()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Current global rank")  # is not in this group
        own = [x for x in (dist.new_group(list(ranks)) for ranks in partition) if x.rank >= 0]
    return _group(own[0]) if own else Group()


def _hybrid_groups(degrees: Degrees) -> Any:
    if dist.is_initialized():  # a second fleet.init would keep the first topology
        names = fleet.get_hybrid_communicate_group().topology().get_hybrid_group_names()
        sizes = {"data": degrees.dp, "sharding": degrees.sharding, "model": degrees.mp}
        sizes |= {"pipe": degrees.pp, "sep": degrees.sep}
        dims = [sizes.get(name, 1) for name in names]
        return fleet.HybridCommunicateGroup(fleet.CommunicateTopology(names, dims))

    fleet.set_log_level("ERROR")
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {
        f"{name}_degree": getattr(degrees, name) for name in ("dp", "sharding", "mp", "pp", "sep")
    }
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # it lists its flags there
            fleet.init(is_collective=True, strategy=strategy, log_level="ERROR")
    except (ValueError, RuntimeError, OSError) as error:
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        raise InputError(
            f"the {degrees.ranks} ranks could not meet at {os.environ.get('PADDLE_MASTER')}; check "
            f"that each was started and can reach that address ({lines[0] if lines else error!r})"
        ) from None
    return fleet.get_hybrid_communicate_group()


def _group(handle: Any) -> Group:
    return Group(handle.rank, handle.nranks, handle) if len(handle.ranks) > 1 else Group()


def _pipeline_ends(groups: Any) -> Group:
    if groups.get_pipe_parallel_world_size() <= 2:
        return _group(groups.get_pipe_parallel_group())
    return _own_among(tuple((x[0], x[-1]) for x in groups.topology().get_comm_list("pipe")))
