"""Candidate layouts as columns of numbers, so that the formulas estimate thousands at once."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fleetx.config.fields import value_at
from fleetx.config.parallel import (
    CHUNK_SIZES,
    KEYS,
    Degrees,
    batch_sizes,
    is_sequence_parallel,
    zero_stage,
)
from fleetx.config.schema import Config

Column = NDArray[np.float64]  # a value for each layout
Flags = NDArray[np.bool_]  # likewise
RECOMPUTE = (None, "core_attn", "full_attn", "full")  # by their numbers in `Candidates.recompute`
NONE, CORE_ATTN, FULL_ATTN, FULL = range(4)
_FOLLOWING = ("Global.local_batch_size", "Engine.accumulate_steps", "Distributed.dp_degree")


@dataclass(frozen=True)
class Candidate:
    """One layout."""

    degrees: Degrees
    zero_stage: int  # 0 without sharding
    sequence_parallel: bool
    micro: int
    recompute: str | None
    chunk_sizes: list[int] | None = field(default=None, compare=False)  # if they must be listed

    @classmethod
    def of(cls, config: Config) -> "Candidate":
        model = config.model
        return cls(
            Degrees.of(config),
            zero_stage(config),
            is_sequence_parallel(config),
            batch_sizes(config, "train").micro,
            model.recompute_granularity if model.use_recompute else None,
        )

    def row(self) -> tuple[int, ...]:
        options = self.zero_stage, self.sequence_parallel, self.micro
        return *astuple(self.degrees), *options, RECOMPUTE.index(self.recompute)

    def overrides(self, global_batch: int, written: dict[str, Any]) -> dict[str, Any]:
        """Those of `keys` that a file needs whose keys, before they are resolved, are `written`."""
        return {
            key: value
            for key, value in self.keys(global_batch).items()
            if (given := value_at(written, key)) != value
            if given is not None or key not in _FOLLOWING
        }

    def keys(self, global_batch: int) -> dict[str, Any]:
        """The configuration's keys that make this layout, whatever the file says."""
        local, stage = global_batch // self.degrees.data_ranks, self.zero_stage
        return {
            **{key: getattr(self.degrees, name) for name, key in KEYS.items()},
            **({CHUNK_SIZES: self.chunk_sizes} if self.chunk_sizes else {}),
            **({"Distributed.sharding.sharding_stage": stage} if stage else {}),
            "Model.sequence_parallel": self.sequence_parallel,
            "Model.use_recompute": bool(self.recompute),
            **({"Model.recompute_granularity": self.recompute} if self.recompute else {}),
            "Global.global_batch_size": global_batch,
            "Global.local_batch_size": local,
            "Global.micro_batch_size": self.micro,
            "Engine.accumulate_steps": local // self.micro,
        }


@dataclass(frozen=True)
class Candidates:
    dp: Column
    sharding: Column
    mp: Column
    pp: Column
    sep: Column
    virtual: Column
    ep: Column
    zero_stage: Column
    sequence_parallel: Column  # 0 or 1
    micro: Column
    recompute: Column

    @classmethod
    def of(cls, candidates: Iterable[Candidate]) -> "Candidates":
        return cls.of_rows(np.array([candidate.row() for candidate in candidates]))

    @classmethod
    def of_rows(cls, rows: NDArray[Any]) -> "Candidates":
        return cls(*rows.reshape(-1, len(fields(cls))).T.astype(np.float64, order="C"))

    def take(self, index: NDArray[Any]) -> "Candidates":
        return Candidates(*(getattr(self, x.name)[index] for x in fields(self)))

    def candidate(self, index: int) -> Candidate:
        values = (int(getattr(self, x.name)[index]) for x in fields(self))
        *degrees, stage, sequence, micro, recompute = values
        return Candidate(Degrees(*degrees), stage, bool(sequence), micro, RECOMPUTE[recompute])

    @cached_property
    def mp_degrees(self) -> tuple[Column, NDArray[np.intp]]:
        """All degrees up to the highest, and each layout's index among them."""
        return np.arange(1.0, self.mp.max(initial=1) + 1), self.mp.astype(np.intp) - 1

    @property
    def ranks(self) -> Column:
        return self.dp * self.sharding * self.mp * self.pp * self.sep

    @property
    def token_split(self) -> Column:
        """The ranks among which sequence parallelism divides the tokens."""
        return np.where(self.sequence_parallel, self.mp, 1.0)

    def sharded_from(self, stage: int) -> Column:
        """The divisor of the state that ZeRO shards from this stage on."""
        return np.where(self.zero_stage >= stage, self.sharding, 1.0)

    @cached_property
    def ep_of_sharding(self) -> Column:
        """ZeRO's ranks that hold different experts, and so shard none among them."""
        return self.ep / np.gcd(self.ep.astype(np.int64), self.dp.astype(np.int64))
