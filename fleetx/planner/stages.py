"""The part of a workload that each pipeline stage has."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fleetx.config.parallel import LEAST_BUCKET, LEAST_PART
from fleetx.planner.candidates import NONE, Candidates, Column
from fleetx.planner.workload import PerKind, Workload
from fleetx.spec.model import with_companions
from fleetx.spec.tensor import TensorSpec

Choice = Callable[[TensorSpec], float]  # whether a tensor counts, or how much each value does


@dataclass(frozen=True)
class Stages:
    """Of many layouts, the pipeline stages that may be the fullest or the slowest.

    A column has a value for each stage. Counts are one rank's.
    """

    work: Workload
    layouts: Candidates  # each once for each of its stages
    firsts: NDArray[np.intp]  # where each layout's stages start
    index: Column
    blocks: PerKind
    recomputable: PerKind  # the share of those that `Model.no_recompute_layers` does not name

    @classmethod
    def of(cls, work: Workload, layouts: Candidates) -> "Stages":
        pairs = layouts.pp * (limit := layouts.virtual.max(initial=0) + 1) + layouts.virtual
        pipelines, of_layout = np.unique(pairs, return_inverse=True)
        tables = [work.telling_stages(*map(int, divmod(pair, limit))) for pair in pipelines]
        sizes = np.array([len(table) for table in tables], np.intp)
        counts = sizes[of_layout]
        firsts, owners = counts.cumsum() - counts, np.repeat(np.arange(len(counts)), counts)
        rows = ((sizes.cumsum() - sizes)[of_layout] - firsts)[owners] + np.arange(len(owners))
        table = np.concatenate(tables or [work.telling_stages(1, 1)]).T.take(rows, axis=1)
        recomputable, kept = np.split(table[1:], 2)
        blocks = recomputable + kept
        shares = recomputable / np.maximum(blocks, 1)
        return cls(work, layouts.take(owners), firsts, table[0], blocks, shares)

    def total(self, of_one: PerKind | float) -> Column:
        """Over a stage's blocks."""
        return (self.blocks * of_one).sum(0)

    def largest(self, of_one: PerKind) -> Column:
        """Among a stage's blocks."""
        return np.where(self.blocks > 0, of_one, 0).max(0)

    def worst(self, column: Column) -> Column:
        """For each layout, the highest value among its stages."""
        return np.maximum.reduceat(column, self.firsts)

    @cached_property
    def teacher(self) -> "Stages | None":
        """Its `worst` has a value for each of these stages."""
        if not (work := self.work.teacher):
            return None
        experts, ep = math.gcd(*work.spec.expert_counts) or 1, self.layouts.ep
        ep = np.where(experts % ep, 1, ep)  # experts that it does not divide stay whole
        return Stages.of(work, replace(self.layouts, ep=ep, recompute=NONE * np.ones_like(ep)))

    @cached_property
    def per_layout(self) -> NDArray[np.intp]:
        return np.diff(self.firsts, append=len(self.index))

    @cached_property
    def logits(self) -> Column:
        """For each token, with padding. Only the last stage of a language model has any."""
        table = self.work.spec.output_table()
        return self._has_head * (table.shard_length(self.layouts.mp) if table else 0.0)

    @cached_property
    def cached_bytes(self) -> Column:
        """Of each token, in decoding."""
        kinds, mp = self.work.spec.block_kinds, self.layouts.mp
        values = np.array([kind.block.mixer.cached_values(mp) for kind in kinds])
        return self.work.hidden_bytes * self.total(values)

    @cached_property
    def state_bytes(self) -> Column:
        """Of each sequence in decoding, whatever its length."""
        kinds, mp = self.work.spec.block_kinds, self.layouts.mp
        return 4 * self.total(np.array([kind.block.mixer.state_values(mp) for kind in kinds]))

    def active(self, chosen: Choice) -> PerKind:
        """The values of a block's matrices that a token meets, wherever they lie."""
        degrees, of_layout = self.layouts.mp_degrees
        sizes = np.zeros((len(self.blocks), len(degrees)))
        for own, tensors in zip(sizes, self.work.block_tensors, strict=True):
            for tensor in (x for x in tensors if x.is_block_matrix and chosen(x)):
                own += tensor.shard_size(degrees) * tensor.used_share
        return sizes.take(of_layout, axis=1)

    @cached_property
    def values(self) -> Column:
        return self._count(lambda tensor: True)

    @cached_property
    def trained(self) -> Column:
        return self._count(lambda tensor: tensor.trained)

    @cached_property
    def bytes_of_weights(self) -> Column:
        return self._count(self.work.bytes_each)

    @cached_property
    def packed(self) -> Column:
        """The values of a base in 8 or 4 bits."""
        return self._count(self.work.is_packed)

    @cached_property
    def largest_packed(self) -> Column:
        """The values of the largest such matrix that is multiplied."""
        work = self.work
        in_blocks = (x for own in work.block_tensors for x in own if work.is_packed(x))
        largest = max((x.size for x in in_blocks), default=0) / self.layouts.mp
        table = work.spec.output_table()
        has_packed_head = bool(table and work.is_packed(table))
        return np.maximum(largest, has_packed_head * self.logits * work.spec.hidden_size)

    @cached_property
    def optimizer_values(self) -> Column:
        """For each trained weight on average, with its master."""
        rule = self.work.config.optimizer
        masters = 1 if self.work.precision.has_masters or self.work.offloads else 0
        moments = 2 if rule.name != "SGD" else 1 if rule.momentum else 0
        return moments + masters - self._count(self.work.uses_muon) / np.maximum(self.trained, 1)

    @cached_property
    def experts(self) -> Column:
        return self._count(lambda tensor: tensor.expert is not None)

    @cached_property
    def trained_experts(self) -> Column:
        return self._count(lambda tensor: tensor.trained and tensor.expert is not None)

    @cached_property
    def own_weight_bytes(self) -> Column:
        """What is left of `bytes_of_weights` under ZeRO-3."""
        return self.bytes_of_weights * self.held(False, 3) / np.maximum(self.values, 1)

    def held(self, trained_only: bool, zero_stage: int) -> Column:
        """A rank's count of all values, or the trained ones, if ZeRO shards from that stage."""
        layouts, values = self.layouts, self.trained if trained_only else self.values
        experts = self.trained_experts if trained_only else self.experts
        again = experts * (layouts.ep_of_sharding - 1) * (layouts.zero_stage >= zero_stage)
        return (values + again) / layouts.sharded_from(zero_stage)

    @cached_property
    def largest_table(self) -> Column:
        """The values of the stage's largest table with a row per token, if it has any."""
        return self._largest_table(lambda _: True)

    @cached_property
    def largest_trained_table(self) -> Column:
        return self._largest_table(lambda tensor: tensor.trained)

    @cached_property
    def one_trained_table(self) -> Column:
        """No larger than the head's, whose gradient is the first to exist."""
        table, largest = self.work.spec.output_table(), self.largest_trained_table
        return np.minimum(largest, self._size_of([table])) if table else largest

    @cached_property
    def bucket(self) -> Column:
        """The values of the largest bucket of blocks."""
        return self.largest(self._matrices * self._blocks_per_bucket)

    @cached_property
    def buckets(self) -> Column:
        return np.ceil((self.blocks / self._blocks_per_bucket).sum(0)) + 1

    @cached_property
    def tied(self) -> Column:
        """The trained values whose gradients the two ends of a pipeline exchange."""
        return (self.layouts.pp > 1) * self._count(lambda tensor: tensor.tied and tensor.trained)

    @cached_property
    def _matrices(self) -> PerKind:
        return self._in_a_block(lambda tensor: tensor.is_block_matrix)

    @cached_property
    def _blocks_per_bucket(self) -> PerKind:
        """ZeRO-3 has a bucket for each block."""
        layouts = self.layouts
        limit = np.maximum(LEAST_BUCKET, layouts.dp * layouts.sharding * LEAST_PART)
        fitting = np.where(layouts.zero_stage < 3, limit // np.maximum(self._matrices, 1), 1)
        return np.clip(fitting, 1, self.total(1))

    @cached_property
    def _has_head(self) -> Column:
        return self.index == self.layouts.pp - 1

    def _count(self, chosen: Choice) -> Column:
        spec = self.work.spec
        first, last = map(with_companions, (spec.embedding_tensors(), spec.head_tensors()))
        tied = self._has_head * self._size_of((x for x in first if x.tied), chosen)
        embeddings = np.where(self.index == 0, self._size_of(first, chosen), tied)
        blocks = self.total(self._in_a_block(chosen))
        return embeddings + blocks + self._has_head * self._size_of(last, chosen)

    def _largest_table(self, chosen: Choice) -> Column:
        first, last = self.work.spec.embedding_tensors(), self.work.spec.head_tensors()
        held = [
            (x, np.where(self.index == 0, 1.0, x.tied * self._has_head)) for x in first.values()
        ]
        held += [(x, self._has_head) for x in last.values()]
        sizes = (here * self._size_of([x], chosen) for x, here in held if x.role == "vocabulary")
        return np.max([0 * self.index, *sizes], 0)

    def _in_a_block(self, chosen: Choice) -> PerKind:
        return np.array([self._size_of(x, chosen) for x in self.work.block_tensors])

    def _size_of(self, tensors: Iterable[TensorSpec], chosen: Choice = lambda _: 1) -> Column:
        degrees, of_layout = self.layouts.mp_degrees
        sizes = np.zeros((2, len(degrees)))  # the second are the experts'
        for tensor in tensors:
            if factor := chosen(tensor):
                sizes[int(tensor.expert is not None)] += factor * tensor.shard_size(degrees)
        return sizes[0][of_layout] + sizes[1][of_layout] / self.layouts.ep
