"""Degree arithmetic: ranks = dp x sharding x mp x pp x sep."""

import math

from fleetx.config.fields import ConfigError
from fleetx.config.schema import Config


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, min(math.isqrt(number), 1 << 16) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def data_ranks(config: Config) -> int:
    """How many ranks divide a batch among them."""
    return (config.distributed.dp_degree or 1) * config.distributed.sharding.sharding_degree


def resolve_degrees(config: Config, ranks: int) -> None:
    distributed = config.distributed
    if distributed.sharding.sharding_offload:
        raise ConfigError("Distributed.sharding.sharding_offload", "is not supported")
    degrees = {
        "Distributed.dp_degree": distributed.dp_degree or ranks,
        "Distributed.sharding.sharding_degree": distributed.sharding.sharding_degree,
        "Distributed.mp_degree": distributed.mp_degree,
        "Distributed.pp_degree": distributed.pp_degree,
        "Distributed.sep_degree": distributed.sep_degree,
    }
    for key, degree in degrees.items():
        if degree > 1:
            raise ConfigError(key, f"is {degree}, but only one device is supported")
    distributed.dp_degree = 1


def check_model_layout(config: Config) -> None:
    pass
