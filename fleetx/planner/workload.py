"""What is to be trained, and the part of it that each pipeline stage has."""

from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fleetx.config.parallel import LEAST_BUCKET, LEAST_PART, MODEL_AXES, batch_sizes
from fleetx.config.precision import PrecisionPolicy, bytes_of
from fleetx.config.schema import Config
from fleetx.data.batching import Timeline
from fleetx.data.samples import Samples
from fleetx.planner.candidates import Candidate, Candidates, Column
from fleetx.planner.devices import Device
from fleetx.spec.block import Activations, BlockSpec
from fleetx.spec.model import ModelSpec, with_companions
from fleetx.spec.tensor import TensorSpec

PerKind = NDArray[np.float64]  # a column for each kind of block, as [kinds, stages] or [kinds, 1]
Choice = Callable[[TensorSpec], bool]
GRADIENT_BYTES = 4


@dataclass(frozen=True)
class Workload:
    config: Config
    spec: ModelSpec
    device: Device
    length: int  # a sample's tokens
    span: int  # those that attend to each other; fewer where a sample packs several examples
    axes: tuple[str, ...] = MODEL_AXES  # along which the model can be divided
    samples: Samples | None = None  # if they have been read

    @classmethod
    def of(
        cls, config: Config, spec: ModelSpec, device: Device, samples: Samples | None
    ) -> "Workload":
        """Unless `samples` tell their lengths, all are taken to be as long as they may be."""
        length = spec.sample_length(config.data.train.dataset.max_seq_len)
        if samples and samples.tokens_per_sample > 1:
            length = samples.tokens_per_sample
        span = (samples and samples.attention_span) or length
        return cls(config, spec, device, length, span, samples=samples)

    @property
    def steps(self) -> int | None:
        """Of the whole run, if that is known."""
        engine, drop_last = self.config.engine, self.config.data.train.sampler.drop_last
        limits = [None if engine.max_steps == -1 else engine.max_steps]
        if engine.run_mode == "epoch" and self.samples:
            timeline = Timeline(len(self.samples), self.batch, engine.num_train_epochs, drop_last)
            limits.append(timeline.steps_left(0))
        return min(filter(None, limits), default=None)

    @property
    def configured(self) -> Candidate:
        """The layout that the configuration names."""
        candidate = Candidate.of(self.config)
        takes_whole_blocks = candidate.recompute and not self.spec.recomputes_attention
        return replace(candidate, recompute="full") if takes_whole_blocks else candidate

    @property
    def batch(self) -> int:
        return batch_sizes(self.config, "train").whole

    @cached_property
    def precision(self) -> PrecisionPolicy:
        wish = self.config.engine.mix_precision
        if wish.dtype not in self.device.narrow_types:
            return PrecisionPolicy()
        return PrecisionPolicy.of(wish, self.device.is_gpu)

    @property
    def peak_flops(self) -> float:
        return self.device.flops if self.precision.is_mixed else self.device.float32_flops

    @property
    def activation_bytes(self) -> int:
        return bytes_of(self.precision.matmuls)

    @property
    def hidden_bytes(self) -> int:
        """Of a value that passes between ops or ranks. A CPU rounds only what it keeps."""
        return self.activation_bytes if self.device.is_gpu else 4

    @property
    def weight_bytes(self) -> int:
        return bytes_of(self.precision.weights)

    @cached_property
    def block_tensors(self) -> list[list[TensorSpec]]:
        """Of one block of each kind."""
        return [with_companions(self.spec.block_tensors(x.first)) for x in self.spec.block_kinds]

    @cached_property
    def activations(self) -> Activations:
        """Each field is `PerKind`."""
        kept = self.spec.activations(self.activation_bytes, self.device.is_gpu)
        return Activations(*(np.reshape(x, (-1, 1)) for x in astuple(kept)))

    def per_kind(self, value: Callable[[BlockSpec], float]) -> PerKind:
        return np.array([[value(kind.block)] for kind in self.spec.block_kinds], np.float64)

    def uses_muon(self, tensor: TensorSpec) -> bool:
        return self.config.optimizer.name == "Muon" and tensor.is_block_matrix and tensor.trained

    @property
    def keeps_scores(self) -> bool:
        """Whether attention makes a length x length matrix, which fused attention does not."""
        is_unfused = self.device.is_gpu and not self.config.model.use_flash_attn
        return is_unfused or not self.spec.fuses_attention

    def tokens_per_second(self, step_seconds: float) -> float:
        return self.batch * self.length / step_seconds

    def mfu(self, step_seconds: float, devices: int) -> float:
        """As the log counts it: without recompute, and without the scores of later tokens."""
        flops = self.tokens_per_second(step_seconds) * self.spec.flops_per_token(self.span)
        return flops / (devices * self.peak_flops)

    def passes(self, layouts: Candidates) -> Column:
        return self.batch / (layouts.dp * layouts.sharding * layouts.micro)

    def tokens(self, layouts: Candidates) -> Column:
        """Of a rank's micro-batch."""
        return layouts.micro * self.length / layouts.sep

    def telling_stages(self, stages: int, virtual: int) -> NDArray[np.float64]:
        """A row for each: its index, then by kind the blocks that recompute takes, and the others.

        It leaves out a middle stage if an earlier one has as many blocks of every kind, since that
        one has as much to do, and more micro-batches in flight.
        """
        each, extra = divmod(self.spec.num_layers, stages * virtual)
        chunks = np.arange(stages * virtual + 1)
        borders = chunks * each + np.minimum(chunks, extra)  # as in `Layout.layers_of`
        exempt = set(self.config.model.no_recompute_layers)

        def held(runs: list[range]) -> NDArray[np.int64]:
            before = sum((np.clip(borders - x.start, 0, len(x)) for x in runs), 0 * borders)
            return np.diff(before).reshape(virtual, stages).sum(0)

        kinds = [kind.runs for kind in self.spec.block_kinds]
        kept = [held([range(n, n + 1) for x in runs for n in exempt if n in x]) for runs in kinds]
        counts = np.transpose([*(np.array([held(runs) for runs in kinds]) - kept), *kept])
        is_covered = np.tril((counts >= counts[:, None]).all(2), -1).any(1)
        index = np.arange(float(stages))
        return np.column_stack([index, counts])[~is_covered | (index == stages - 1)]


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
    def per_layout(self) -> NDArray[np.intp]:
        return np.diff(self.firsts, append=len(self.index))

    @cached_property
    def logits(self) -> Column:
        """For each token, with padding. Only the last stage of a language model has any."""
        table = self.work.spec.output_table()
        return self._has_head * (table.shard_length(self.layouts.mp) if table else 0.0)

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
        frozen = bytes_of(self.work.precision.frozen_base) * (self.values - self.trained)
        return self.work.weight_bytes * self.trained + frozen

    @cached_property
    def optimizer_values(self) -> Column:
        """For each trained weight on average, with its master."""
        rule, masters = self.work.config.optimizer, 1 if self.work.precision.has_masters else 0
        moments = 2 if rule.name != "SGD" else 1 if rule.momentum else 0
        return moments + masters - self._count(self.work.uses_muon) / np.maximum(self.trained, 1)

    @cached_property
    def experts(self) -> Column:
        return self._count(lambda tensor: tensor.expert is not None)

    @cached_property
    def trained_experts(self) -> Column:
        return self._count(lambda tensor: tensor.trained and tensor.expert is not None)

    def held(self, trained_only: bool, zero_stage: int) -> Column:
        """A rank's count of all values, or the trained ones, if ZeRO shards from that stage."""
        layouts, values = self.layouts, self.trained if trained_only else self.values
        experts = self.trained_experts if trained_only else self.experts
        again = experts * (layouts.ep_of_sharding - 1) * (layouts.zero_stage >= zero_stage)
        return (values + again) / layouts.sharded_from(zero_stage)

    @cached_property
    def largest_table(self) -> Column:
        """The values of one of the vocabulary's tables, if the stage has any."""
        table = self.work.spec.output_table()
        tables = self._count(lambda tensor: tensor.role == "vocabulary")
        return np.minimum(tables, self._size_of([table])) if table else tables

    @cached_property
    def one_trained_table(self) -> Column:
        tables = self._count(lambda tensor: tensor.role == "vocabulary" and tensor.trained)
        return np.minimum(tables, self.largest_table)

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
        first, last = (
            list(filter(chosen, with_companions(tensors)))
            for tensors in (spec.embedding_tensors(), spec.head_tensors())
        )
        tied = self._has_head * self._size_of(tensor for tensor in first if tensor.tied)
        embeddings = np.where(self.index == 0, self._size_of(first), tied)
        blocks = self.total(self._in_a_block(chosen))
        return embeddings + blocks + self._has_head * self._size_of(last)

    def _in_a_block(self, chosen: Choice) -> PerKind:
        return np.array([self._size_of(filter(chosen, x)) for x in self.work.block_tensors])

    def _size_of(self, tensors: Iterable[TensorSpec]) -> Column:
        degrees, of_layout = self.layouts.mp_degrees
        sizes = np.zeros((2, len(degrees)))  # the second are the experts'
        for tensor in tensors:
            sizes[int(tensor.expert is not None)] += tensor.shard_size(degrees)
        return sizes[0][of_layout] + sizes[1][of_layout] / self.layouts.ep
