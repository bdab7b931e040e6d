"""The mesh of ranks with its named axes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from fleetx.distributed.collectives import Group
from fleetx.distributed.control.plane import ControlPlane
from fleetx.spec import pipeline
from fleetx.spec.model import ModelSpec

# A parameter has a placement on each of these, and gradients are reduced in this order.
PARAMETER_AXES = {
    "sharding": "ZeRO rank",
    "replicas": "replica",
    "mp": "tensor-parallel rank",
    "pp": "pipeline stage",
}
_ALONE = Group()


@dataclass(frozen=True)
class Layout:
    """This rank's group along each axis, and options of their use. The default is one process."""

    world: Group = _ALONE
    dp: Group = _ALONE  # data parallelism
    sharding: Group = _ALONE  # data parallelism with ZeRO
    mp: Group = _ALONE  # tensor parallelism
    pp: Group = _ALONE  # pipeline parallelism
    sep: Group = _ALONE  # context parallelism
    replicas: Group = _ALONE  # dp x sep as one axis: ranks with equal weights and optimizer state
    pipeline_ends: Group = _ALONE  # the first and the last stage; alone on the other stages
    ep: Group = _ALONE  # expert parallelism: data-parallel ranks that hold different experts
    # What is left of three axes for an expert, without the ranks that have other experts.
    expert_axes: Mapping[str, Group] = field(default_factory=dict, hash=False)
    hybrid_groups: Any = None  # fleet's HybridCommunicateGroup

    zero_stage: int = 0  # 0 without ZeRO
    sequence_parallel: bool = False
    chunks_per_stage: int = 1  # above 1 in an interleaved pipeline
    chunk_sizes: tuple[int, ...] = ()  # each chunk's number of blocks, unless they are even
    recompute: str | None = None  # the granularity
    no_recompute_layers: frozenset[int] = frozenset()
    overlaps_gradients: bool = False  # their reduction starts during backward
    overlaps_weights: bool = False  # their all-gathers run ahead of the layers that use them
    control: ControlPlane = field(default_factory=ControlPlane)  # among all ranks

    def __getitem__(self, axis: str) -> Group:
        return getattr(self, axis)

    def holders(self, axis: str) -> Group:
        """The ranks along an axis that hold a parameter which the axis does not shard."""
        return self.pipeline_ends if axis == "pp" else self[axis]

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

    @cached_property
    def of_experts(self) -> "Layout":
        """The layout as an expert's parameters see it."""
        if not self.expert_axes:
            return self
        axes: dict[str, Any] = dict(self.expert_axes)
        stage = self.zero_stage if axes["sharding"].size > 1 else 0
        return replace(self, **axes, expert_axes={}, zero_stage=stage)

    @property
    def chunk_count(self) -> int:
        """The number of consecutive parts into which the pipeline cuts the model."""
        return self.pp.size * self.chunks_per_stage

    @property
    def own_chunks(self) -> range:
        return range(self.pp.rank, self.chunk_count, self.pp.size)

    def is_last_chunk(self, chunk: int) -> bool:
        return chunk == self.chunk_count - 1

    def layers_of(self, chunk: int, layer_count: int) -> range:
        sizes = self.chunk_sizes or pipeline.even_sizes(layer_count, self.chunk_count)
        return range(sum(sizes[:chunk]), sum(sizes[: chunk + 1]))

    def placing(self, spec: ModelSpec) -> "Layout":
        """With chunk sizes that suit this model. A frozen one may need others than the run's."""
        sizes = pipeline.chunk_sizes(spec, self.chunk_count, self.chunk_sizes)
        return replace(self, chunk_sizes=tuple(sizes))

    def recompute_of(self, layer: int) -> str | None:
        return None if layer in self.no_recompute_layers else self.recompute

    def gather_lists(self, phase: str, own: list[Any]) -> list[Any]:
        """Joins the lists of JSON values of the model's whole copies, in their order."""
        reports = self.mp.rank == self.sep.rank == self.ep.rank == 0 and self.is_last_stage
        parts = self.control.all_gather(phase, [self.of_experts.data_rank, own if reports else []])
        return [item for _, items in sorted(parts, key=lambda part: part[0]) for item in items]
