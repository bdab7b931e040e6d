"""Batch arithmetic: global = local x dp x sharding, and local = micro x accumulation."""

from dataclasses import dataclass

from fleetx.common.arithmetic import divisors
from fleetx.common.errors import either
from fleetx.config.data_section import Split
from fleetx.config.fields import ConfigError
from fleetx.config.parallel import Degrees
from fleetx.config.schema import Config

_DEFAULT_GLOBAL_BATCH = 8


@dataclass(frozen=True)
class BatchSizes:
    whole: int  # over the whole job
    micro: int  # per forward pass


def batch_sizes(config: Config, split: Split) -> BatchSizes:
    """The sizes of one split in a resolved configuration."""
    own = config.data.section(split).sampler.batch_size
    if own:
        return BatchSizes(own, -(-own // Degrees.of(config).data_ranks))
    assert config.global_.global_batch_size and config.global_.micro_batch_size
    return BatchSizes(config.global_.global_batch_size, config.global_.micro_batch_size)


def resolve_batches(config: Config) -> Config:
    sizes, accumulation = config.global_, config.engine.accumulate_steps
    local = _local_batch(config)
    if sizes.chooses_micro_batch and accumulation:
        raise ConfigError(
            "Engine.accumulate_steps", "is given, but micro_batch_size is auto; leave it unset"
        )
    for key, part in (
        ("Global.micro_batch_size", sizes.micro_batch_size),
        ("Engine.accumulate_steps", accumulation),
    ):
        if part and local % part:
            raise ConfigError(
                key,
                f"is {part}, which does not divide the local batch of {local}; "
                f"use {either(divisors(local))}",
            )
    micro = sizes.micro_batch_size or local // (accumulation or _default_passes(config, local))
    if accumulation and micro * accumulation != local:
        raise ConfigError(
            "Engine.accumulate_steps",
            f"is {accumulation}, but the local batch of {local} makes {local // micro} "
            f"micro-batches of {micro}; leave it unset",
        )
    return with_batch(config, local * Degrees.of(config).data_ranks, micro)


def with_batch(config: Config, whole: int, micro: int) -> Config:
    """With this global batch and micro-batch, and the sizes that follow in its layout."""
    local = whole // Degrees.of(config).data_ranks
    sizes = {"global_batch_size": whole, "local_batch_size": local, "micro_batch_size": micro}
    return config.updated(
        {"Global": config.global_.replace(**sizes), "Engine.accumulate_steps": local // micro}
    )


def _default_passes(config: Config, local: int) -> int:
    """One, or enough that a pipeline's stages idle for less than a fifth of a step."""
    stages = config.distributed.pp_degree
    return min((n for n in divisors(local) if stages == 1 or n >= 4 * stages), default=local)


def _local_batch(config: Config) -> int:
    sizes, ranks = config.global_, Degrees.of(config).data_ranks
    whole, local = sizes.global_batch_size, sizes.local_batch_size
    if whole and local and whole != local * ranks:
        raise ConfigError(
            "Global.global_batch_size",
            f"is {whole}, but a local batch of {local} x {ranks} data-parallel ranks is "
            f"{local * ranks}; leave one of the two unset",
        )
    if whole and whole % ranks:
        raise ConfigError(
            "Global.global_batch_size",
            f"is {whole}, which {ranks} data-parallel ranks (dp x sharding) cannot share equally; "
            f"use a multiple of {ranks}",
        )
    if whole:
        return whole // ranks
    if local:
        return local
    accumulation = config.engine.accumulate_steps or 1
    return accumulation * (
        sizes.micro_batch_size or max(1, _DEFAULT_GLOBAL_BATCH // (ranks * accumulation))
    )
