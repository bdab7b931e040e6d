"""What is to be trained, and on which kind of device."""

from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fleetx.common.quantized import bytes_per_weight, tensor_type
from fleetx.config.parallel import MODEL_AXES, batch_sizes, listed_chunk_sizes
from fleetx.config.precision import PrecisionPolicy, bytes_of
from fleetx.config.schema import Config
from fleetx.data.batching import Timeline
from fleetx.data.samples import Samples
from fleetx.planner.candidates import Candidate, Candidates, Column
from fleetx.planner.devices import Device
from fleetx.spec.block import Activations, BlockSpec
from fleetx.spec.model import FrozenSizes, ModelSpec, with_companions
from fleetx.spec.pipeline import chunk_sizes
from fleetx.spec.tensor import Origin, TensorSpec

PerKind = NDArray[np.float64]  # a column for each kind of block, as [kinds, stages] or [kinds, 1]
GRADIENT_BYTES = 4


@dataclass(frozen=True)
class Rollouts:
    """What a run generates for one sample, if no completion ends early."""

    prompt: int  # tokens
    completions: int
    new_tokens: int  # of each
    share: float = 1  # of a step's samples, on average, those that get them anew

    def tokens(self, shares_prompt: bool) -> int:
        prompts = 1 if shares_prompt else self.completions
        return prompts * self.prompt + self.completions * self.new_tokens


@dataclass(frozen=True)
class Workload:
    config: Config
    spec: ModelSpec
    device: Device
    length: int  # a sample's tokens
    span: int  # those that attend to each other; fewer where a sample packs several examples
    axes: tuple[str, ...] = MODEL_AXES  # along which the model can be divided
    samples: Samples | None = None  # if they have been read
    rollouts: Rollouts | None = None  # a sample is then a prompt with its completions
    teacher_sizes: FrozenSizes | None = None
    weight_type: str | None = None  # only of a frozen model

    @classmethod
    def of(
        cls, config: Config, spec: ModelSpec, device: Device, samples: Samples | None
    ) -> "Workload":
        """Unless `samples` tell their lengths, all are taken to be as long as they may be."""
        length = spec.sample_length(config.data.train.dataset.max_seq_len)
        if samples and samples.tokens_per_sample > 1:
            length = samples.tokens_per_sample
        span = (samples and samples.attention_span) or length
        return cls(config, spec, device, length, span, samples=samples).with_rows(length, span)

    def with_rows(self, length: int, span: int) -> "Workload":
        """For a data set whose samples have that length. Rollouts add completions to each."""
        config, grpo, distill = self.config, self.config.model.grpo, self.config.model.distill
        if grpo:
            count, share = grpo.num_generations, 1 / grpo.num_iterations
        elif distill and distill.on_policy:  # one for each example that a sample packs
            packs = self.samples and self.samples.attention_span
            count = self.samples.tokens_per_sample // packs if self.samples and packs else 1
            share = distill.on_policy
        else:
            return replace(self, length=length, span=span)
        positions = self.spec.most_tokens()
        new_tokens = min(config.generation.max_dec_len, positions - 1)
        rollouts = Rollouts(min(length, positions - new_tokens), count, new_tokens, share)
        length = rollouts.tokens(config.engine.share_prefixes)
        return replace(self, length=length, span=rollouts.prompt + new_tokens, rollouts=rollouts)

    def at_its_longest(self, may_grow: bool = False) -> "Workload":
        """For the samples that decide whether a run fits. A module's `prepare` may extend them."""
        allowed = self.spec.sample_length(self.config.data.train.dataset.max_seq_len)
        longest = self.samples.longest if self.samples else None
        may_grow &= not (self.rollouts or self.config.model.distill)  # those are counted
        length = max(longest or allowed, allowed if may_grow else 0)
        return self.with_rows(length, self.span * length // self.length if longest else self.span)

    @cached_property
    def teacher(self) -> "Workload | None":
        """The same samples in `Model.teacher`, which only runs forward."""
        if not (self.teacher_sizes and (keys := self.config.model.teacher)):
            return None
        spec, stored = self.teacher_sizes
        own = {"Model.lora": None, "Model.teacher": None, "Distributed.pp_layers": "auto"}
        config = self.config.updated(own | {"Model.no_recompute_layers": []})
        return replace(self, config=config, spec=spec, weight_type=keys.weight_type or stored)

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
    def offloads(self) -> bool:
        return self.device.is_gpu and self.config.distributed.sharding.sharding_offload

    @property
    def asks_reference(self) -> bool:
        """Whether each micro-batch has one more forward pass, with the initial weights."""
        return bool(self.config.model.grpo and self.config.model.grpo.beta)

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

    def is_packed(self, tensor: TensorSpec) -> bool:
        """Whether it is held in 8 or 4 bits."""
        return self._frozen_type(tensor) in ("int8", "int4")

    def bytes_each(self, tensor: TensorSpec) -> float:
        """Of its values in the model."""
        if (frozen := self._frozen_type(tensor)) and frozen != "float32":
            return bytes_per_weight(tensor_type(frozen, tensor.role == "vocabulary"))
        return self.weight_bytes if tensor.trained else bytes_of(self.precision.frozen_base)

    def _frozen_type(self, tensor: TensorSpec) -> str | None:
        if not (tensor.is_block_matrix or tensor.role == "vocabulary"):
            return None
        lora = self.config.model.lora
        return lora.base_type if lora and tensor.origin is Origin.FROZEN_BASE else self.weight_type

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

    @property
    def flops_per_token(self) -> float:
        """With a teacher's forward pass."""
        teaching = self.teacher.flops_per_token / 3 if self.teacher else 0
        return self.spec.flops_per_token(self.span) + teaching

    def tokens_per_second(self, step_seconds: float) -> float:
        return self.batch * self.length / step_seconds

    def mfu(self, step_seconds: float, devices: int) -> float:
        """As the log counts it: without recompute, and without the scores of later tokens."""
        flops = self.tokens_per_second(step_seconds) * self.flops_per_token
        return flops / (devices * self.peak_flops)

    def passes(self, layouts: Candidates) -> Column:
        return self.batch / (layouts.dp * layouts.sharding * layouts.micro)

    def own_samples(self, layouts: Candidates) -> Column:
        """A rank's, in a step."""
        return self.batch / (layouts.dp * layouts.sharding)

    def prompts_at_once(self, layouts: Candidates) -> Column:
        """That a rank decodes."""
        return np.minimum(self.own_samples(layouts), self.config.generation.batch_size)

    def tokens(self, layouts: Candidates) -> Column:
        """Of a rank's micro-batch."""
        return layouts.micro * self.length / layouts.sep

    def telling_stages(self, stages: int, virtual: int) -> NDArray[np.float64]:
        """A row for each: its index, then by kind the blocks that recompute takes, and the others.

        It leaves out a middle stage if an earlier one has as many blocks of every kind, since that
        one has as much to do, and more micro-batches in flight.
        """
        sizes = chunk_sizes(self.spec, stages * virtual, listed_chunk_sizes(self.config))
        borders = np.cumsum([0, *sizes])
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
