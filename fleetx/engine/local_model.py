"""This rank's part of a module's model, for training or for evaluation."""

from fleetx.checkpoint.loading import load_shards
from fleetx.checkpoint.source import TensorSource
from fleetx.common.console import log
from fleetx.config.precision import NEEDS_KERNELS, PrecisionPolicy, why_float32_on_cpu
from fleetx.config.schema import MixedPrecisionConfig
from fleetx.distributed.device import on_gpu
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters import weights as weight_tools
from fleetx.distributed.parameters.store import ParameterStore
from fleetx.engine.forward_backward import ForwardBackward, PipelinedForwardBackward
from fleetx.engine.module import Module
from fleetx.ops import native, randomness
from fleetx.spec.tensor import Origin


class LocalModel:
    def __init__(self, module: Module) -> None:
        config, self.layout, self.module = module.config, module.layout, module
        self.precision = _agreed_precision(config.engine.mix_precision, self.layout)
        randomness.seed_paddle(config.global_.seed)
        module.model = module.build_model()
        self.store = ParameterStore(module.model, self.layout, self.precision)
        self.weights = self.store.weights
        kind = PipelinedForwardBackward if self.layout.pp.size > 1 else ForwardBackward
        self.forward_backward = kind(module, self.precision, self.store)

    def initialize(self, only_frozen_base: bool = False) -> TensorSource | None:
        """Loads and returns the module's initial weights. What those need not have is random."""
        weights = [
            weight
            for weight in self.weights
            if weight.info.origin is Origin.FROZEN_BASE or not only_frozen_base
        ]
        if only_frozen_base and not self.store.has_frozen_base:
            return None
        source = self.module.initial_weights()
        new: list[weight_tools.Weight] = []
        stored: list[weight_tools.Weight] = []
        for weight in weights:
            is_optional = weight.info.origin is Origin.ADDED
            is_new = source is None or (is_optional and weight.shard.name not in source.shapes)
            (new if is_new else stored).append(weight)
        weight_tools.initialize(new, self.module.config.global_.seed)
        if source:
            load_shards(source, [(weight.shard, weight.values) for weight in stored])
        weight_tools.require_equal_replicas(weights, self.layout)
        self.store.refresh()
        return source


def _agreed_precision(config: MixedPrecisionConfig, layout: Layout) -> PrecisionPolicy:
    """Hosts may have different CPUs. They compute in bfloat16 only if all of them can."""
    if config.enable and not on_gpu():
        own = why_float32_on_cpu(config) or (None if native.available() else NEEDS_KERNELS)
        for rank, reason in enumerate(layout.control.all_gather("the precision", own)):
            if reason:
                log.info(f"{f'on rank {rank} ' * (rank > 0)}{reason}, so this run uses float32")
                return PrecisionPolicy()
    return PrecisionPolicy.of(config, on_gpu())
