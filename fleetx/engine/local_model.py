"""This rank's part of a module's model, for training or for evaluation."""

from fleetx.checkpoint.loading import load_shards
from fleetx.checkpoint.source import TensorSource
from fleetx.distributed.parameters import weights as weight_tools
from fleetx.distributed.parameters.store import ParameterStore
from fleetx.distributed.precision import settle_precision
from fleetx.engine.forward_backward import ForwardBackward, PipelinedForwardBackward
from fleetx.engine.module import Module
from fleetx.ops import randomness
from fleetx.spec.tensor import Origin


class LocalModel:
    def __init__(self, module: Module) -> None:
        config, self.layout, self.module = module.config, module.layout, module
        wish, spec = config.engine.mix_precision, module.model_spec(config)
        self.precision = module.precision = settle_precision(wish, spec, self.layout.control)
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
