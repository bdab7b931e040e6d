"""What is to be trained, and the part of it that one pipeline stage has."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fleetx.config.batches import batch_sizes
from fleetx.config.parallel import LEAST_BUCKET, LEAST_PART, MODEL_AXES
from fleetx.config.precision import PrecisionPolicy, bytes_of
from fleetx.config.schema import Config
from fleetx.data.samples import Samples
from fleetx.planner.candidates import Candidate, Candidates, Column
from fleetx.planner.devices import Device
from fleetx.spec.model import ModelSpec, with_companions
from fleetx.spec.tensor import TensorSpec

GRADIENT_BYTES = 4


@dataclass(frozen=True)
class Workload:
    config: Config
    spec: ModelSpec
    device: Device
    length: int  # a sample's tokens
    span: int  # those that attend to each other; fewer where a sample packs several examples
    axes: tuple[str, ...] = MODEL_AXES  # along which the model can be divided

    @classmethod
    def of(
        cls, config: Config, spec: ModelSpec, device: Device, samples: Samples | None
    ) -> "Workload":
        """Unless `samples` tell their lengths, all are taken to be as long as they may be."""
        length = spec.sample_length(config.data.train.dataset.max_seq_len)
        if samples and samples.tokens_per_sample > 1:
            length = samples.tokens_per_sample
        return cls(config, spec, device, length, (samples and samples.attention_span) or length)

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
        device = self.device
        return device.flops if self.precision.is_mixed else device.float32_flops or device.flops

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
    def optimizer_values(self) -> float:
        """For each trained weight on average, with its master."""
        rule, spec = self.config.optimizer, self.spec
        values: float = 2 if rule.name != "SGD" else bool(rule.momentum)
        values -= spec.num_layers * sum(x.size for x in self.muon_matrices) / spec.parameter_count()
        return values + self.precision.has_masters

    @cached_property
    def muon_matrices(self) -> list[TensorSpec]:
        """Of one block."""
        is_muon = self.config.optimizer.name == "Muon"
        return [matrix for matrix in self.spec.block_matrices() if is_muon and matrix.trained]

    @property
    def keeps_scores(self) -> bool:
        """Whether attention makes a length x length matrix, which fused attention does not."""
        is_unfused = self.device.is_gpu and not self.config.model.use_flash_attn
        return is_unfused or not self.spec.fuses_attention

    @property
    def recomputed_share(self) -> float:
        return 1 - len(set(self.config.model.no_recompute_layers)) / self.spec.num_layers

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


@dataclass(frozen=True)
class Stage:
    """The first or the last; the others have less to hold and to do. Counts are one rank's."""

    work: Workload
    layouts: Candidates
    is_last: bool

    @classmethod
    def ends(cls, work: Workload, layouts: Candidates) -> "tuple[Stage, Stage]":
        return cls(work, layouts, False), cls(work, layouts, True)

    @cached_property
    def index(self) -> Column:
        return (self.layouts.pp - 1) * self.is_last

    @cached_property
    def layers(self) -> Column:
        stages, virtual, count = self.layouts.pp, self.layouts.virtual, self.work.spec.num_layers
        each = np.floor(count / (stages * virtual))
        return each * virtual + np.ceil((count - each * stages * virtual - self.index) / stages)

    @cached_property
    def logits(self) -> Column:
        """For each token, with padding. Only the last stage of a language model has any."""
        table = self.work.spec.output_table()
        return self._has_head * (table.shard_length(self.layouts.mp) if table else 0.0)

    @cached_property
    def block_matrices(self) -> Column:
        """The values of one block's matrices."""
        return self._size_of(self.work.spec.block_matrices())

    @cached_property
    def active_matrices(self) -> Column:
        """Those of them that a token meets, wherever they lie."""
        spec, (degrees, of_layout) = self.work.spec, self.layouts.mp_degrees
        sizes = (x.shard_size(degrees) * spec.used_share(x) for x in spec.block_matrices())
        return sum(sizes, np.zeros_like(degrees))[of_layout]

    @cached_property
    def attention_matrices(self) -> Column:
        return self._size_of(x for x in self.work.spec.block_matrices() if x.role == "attention")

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
    def trained_experts(self) -> Column:
        return self._count(lambda tensor: tensor.trained and tensor.expert is not None)

    def held(self, trained_only: bool, zero_stage: int) -> Column:
        """A rank's count of all values, or the trained ones, if ZeRO shards from that stage."""
        layouts, values = self.layouts, self.trained if trained_only else self.values
        experts = (
            self.trained_experts if trained_only else self._count(lambda x: x.expert is not None)
        )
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
        """The values of a bucket of blocks. ZeRO-3 has one for each block."""
        layouts = self.layouts
        limit = np.maximum(LEAST_BUCKET, layouts.dp * layouts.sharding * LEAST_PART)
        blocks = limit // np.maximum(self.block_matrices, 1)
        return self.block_matrices * np.clip(blocks * (layouts.zero_stage < 3), 1, self.layers)

    @cached_property
    def buckets(self) -> Column:
        return np.ceil(self.layers * self.block_matrices / np.maximum(self.bucket, 1)) + 1

    @cached_property
    def tied(self) -> Column:
        """The trained values whose gradients the two ends of a pipeline exchange."""
        return (self.layouts.pp > 1) * self._count(lambda tensor: tensor.tied and tensor.trained)

    @property
    def _has_head(self) -> Column:
        return self.index == self.layouts.pp - 1

    def _count(self, chosen: Callable[[TensorSpec], bool]) -> Column:
        spec = self.work.spec
        first, block, last = (
            list(filter(chosen, with_companions(tensors)))
            for tensors in (spec.embedding_tensors(), spec.block_tensors(0), spec.head_tensors())
        )
        tied = self._size_of(tensor for tensor in first if tensor.tied)
        embeddings = np.where(self.index == 0, self._size_of(first), tied)
        return (
            embeddings + self.layers * self._size_of(block) + self._has_head * self._size_of(last)
        )

    def _size_of(self, tensors: Iterable[TensorSpec]) -> Column:
        degrees, of_layout = self.layouts.mp_degrees
        sizes = np.zeros((2, len(degrees)))  # the second are the experts'
        for tensor in tensors:
            sizes[int(tensor.expert is not None)] += tensor.shard_size(degrees)
        return sizes[0, of_layout] + sizes[1, of_layout] / self.layouts.ep
