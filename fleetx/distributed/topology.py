"""Joins the ranks under fleet, and reads this rank's groups from its topology."""

import contextlib
import functools
import io
import os
import warnings
from dataclasses import replace
from typing import Any

import paddle.distributed as dist
from paddle.distributed import fleet

from fleetx.common.errors import InputError
from fleetx.config.parallel import Degrees
from fleetx.distributed.collectives import Group
from fleetx.distributed.mesh import Layout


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
    if degrees.sep == 1:
        return layout
    sep, replicas = groups.get_sep_parallel_group(), groups.get_dp_sep_parallel_group()
    return replace(layout, sep=_group(sep), replicas=_group(replicas))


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
    # All ranks create every group, since fleet numbers them in order.
    pairs = [[ranks[0], ranks[-1]] for ranks in groups.topology().get_comm_list("pipe")]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Current global rank")  # is not in this pair
        own = [handle for handle in map(dist.new_group, pairs) if handle.rank >= 0]
    return _group(own[0]) if own else Group()
