"""The arithmetic of degrees and batches.

ranks = dp x sharding x mp x pp x sep
global batch = local x dp x sharding, and local = micro x accumulation
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import asdict, dataclass

from fleetx.common.arithmetic import divisors
from fleetx.common.errors import either
from fleetx.config.data_section import Split
from fleetx.config.fields import ConfigError
from fleetx.config.schema import Config

LEAST_BUCKET, LEAST_PART = 1 << 23, 1 << 18
KEYS = {
    "dp": "Distributed.dp_degree",
    "sharding": "Distributed.sharding.sharding_degree",
    "mp": "Distributed.mp_degree",
    "pp": "Distributed.pp_degree",
    "sep": "Distributed.sep_degree",
    "virtual": "Model.virtual_pp_degree",
    "ep": "Distributed.ep_degree",
}
CHUNK_SIZES = "Distributed.pp_layers"
# These divide the model, so it must be written for them.
MODEL_AXES: tuple[str, ...] = ("mp", "pp", "sep")
_DEFAULT_GLOBAL_BATCH = 8


@dataclass(frozen=True)
class Degrees:
    dp: int = 1
    sharding: int = 1
    mp: int = 1
    pp: int = 1
    sep: int = 1
    virtual: int = 1  # chunks of the model per pipeline stage
    ep: int = 1  # the data-parallel ranks that divide an MoE's experts

    @classmethod
    def of(cls, config: Config) -> Degrees:
        given = config.distributed
        return cls(
            given.dp_degree or 1,
            given.sharding.sharding_degree,
            given.mp_degree,
            given.pp_degree,
            given.sep_degree,
            config.model.virtual_pp_degree if given.pp_degree > 1 else 1,
            given.ep_degree,
        )

    @property
    def data_ranks(self) -> int:
        """How many ranks divide a batch among them."""
        return self.dp * self.sharding

    @property
    def ranks(self) -> int:
        return self.data_ranks * self.mp * self.pp * self.sep

    @property
    def chunks(self) -> int:
        """The number of consecutive parts into which the pipeline cuts the model."""
        return self.pp * self.virtual

    def above_one(self) -> dict[str, int]:
        """Of those that add ranks."""
        return {x: n for x, n in asdict(self).items() if n > 1 and x not in ("virtual", "ep")}

    def beyond(self, axes: Collection[str]) -> list[str]:
        """The axes in use that divide the model, but are not among `axes`."""
        return [axis for axis in MODEL_AXES if getattr(self, axis) > 1 and axis not in axes]

    def __str__(self) -> str:
        return " x ".join(f"{name} {n}" for name, n in self.above_one().items()) or "one process"


def listed_chunk_sizes(config: Config) -> tuple[int, ...]:
    """Empty unless there is a pipeline, and the configuration lists the blocks of its chunks."""
    given = config.distributed
    return (
        tuple(given.pp_layers) if given.pp_degree > 1 and isinstance(given.pp_layers, list) else ()
    )


def zero_stage(config: Config) -> int:
    """0 without sharding."""
    sharding = config.distributed.sharding
    return sharding.sharding_stage if sharding.sharding_degree > 1 else 0


def bucket_limit(data_ranks: int) -> int:
    """The values up to which blocks share a bucket. Each rank's part must be worth a message."""
    return max(LEAST_BUCKET, data_ranks * LEAST_PART)


def is_sequence_parallel(config: Config) -> bool:
    return config.model.sequence_parallel and config.distributed.mp_degree > 1


def layout_in_words(config: Config) -> str:
    degrees, sizes = Degrees.of(config), listed_chunk_sizes(config)
    options = {
        f"ZeRO-{zero_stage(config)}": degrees.sharding > 1,
        "sequence parallel": is_sequence_parallel(config),
        f"{degrees.virtual} chunks per stage": degrees.virtual > 1,
        f"blocks as {' + '.join(map(str, sizes))}": bool(sizes),
        f"experts on {degrees.ep} ranks": degrees.ep > 1,
    }
    ranks = f"{degrees.ranks} ranks = " if degrees.ranks > 1 else ""
    return ", ".join([f"{ranks}{degrees}", *filter(options.get, options)])


def passes_to_run(passes: int, stages: int, virtual: int) -> int:
    """The fewest passes, of at least `passes`, that fleet has a pipeline schedule for."""
    if virtual == 1:
        return passes
    return stages if passes <= stages else max(passes, 2 * stages)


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
