"""This rank's place in the job."""

from dataclasses import dataclass, field
from typing import Any

from fleetx.distributed.control.plane import ControlPlane
from fleetx.distributed.group import Group

_ALONE = Group()


@dataclass(frozen=True)
class Layout:
    """The default is one process."""

    world: Group = _ALONE
    dp: Group = _ALONE
    sharding: Group = _ALONE
    mp: Group = _ALONE
    pp: Group = _ALONE
    sep: Group = _ALONE
    replicas: Group = _ALONE  # dp x sep: ranks with the same weights and optimizer state
    ends: Group = _ALONE  # a pipeline's first and last stage, which share tied weights
    sharding_stage: int = 0  # 0 without sharding
    sequence_parallel: bool = False
    overlaps_gradients: bool = False  # their sums start during backward
    overlaps_weights: bool = False  # updated rows arrive during the next forward pass
    fuses_gradients: bool = False  # large ones also travel together
    chunks_per_stage: int = 1
    hybrid_groups: Any = None  # fleet's HybridCommunicateGroup
    control: ControlPlane = field(default_factory=ControlPlane)  # among all ranks

    @property
    def data_ranks(self) -> int:
        return self.dp.size * self.sharding.size

    @property
    def data_rank(self) -> int:
        return self.dp.rank * self.sharding.size + self.sharding.rank

    @property
    def is_first_stage(self) -> bool:
        return self.pp.rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pp.rank == self.pp.size - 1

    @property
    def chunk_count(self) -> int:
        """The number of consecutive parts into which the pipeline cuts the model."""
        return self.pp.size * self.chunks_per_stage

    @property
    def own_chunks(self) -> range:
        return range(self.pp.rank, self.chunk_count, self.pp.size)

    def gather_lists(self, phase: str, own: list[Any]) -> list[Any]:
        """The JSON items of all data ranks, in their order."""
        speaks = self.mp.rank == 0 and self.sep.rank == 0 and self.is_last_stage
        parts = self.control.all_gather(phase, [self.data_rank, own if speaks else []])
        return [item for _, items in sorted(parts, key=lambda part: part[0]) for item in items]

    def layers_of(self, chunk: int, layer_count: int) -> range:
        """Left-over layers go to the first chunks, since the last one also runs the head."""
        each, extra = divmod(layer_count, self.chunk_count)
        start = chunk * each + min(chunk, extra)
        return range(start, start + each + (chunk < extra))
