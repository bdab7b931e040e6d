"""The type in which each weight is held. It is created so, and loaded straight into that."""

from collections.abc import Callable
from dataclasses import dataclass, field

from fleetx.common.quantized import bytes_per_weight
from fleetx.config.precision import PrecisionPolicy, bytes_of
from fleetx.spec.tensor import Origin, TensorSpec

Packing = Callable[[TensorSpec], str]  # gives a frozen matrix its packed type


@dataclass(frozen=True)
class WeightTypes:
    precision: PrecisionPolicy = field(default_factory=PrecisionPolicy)
    packing: Packing | None = None
    trains: bool = True  # for inference all weights are frozen, and else only a base under LoRA
    in_a_run: bool = False  # for a frozen model beside the one that trains

    @property
    def suits_any_layout(self) -> bool:
        """Quantized weights then have the same blocks in each, and round no input."""
        return self.trains or self.in_a_run

    def packed_type(self, spec: TensorSpec) -> str | None:
        """None for what stays a parameter."""
        is_frozen = spec.origin is Origin.FROZEN_BASE or not self.trains
        is_large = spec.is_block_matrix or spec.role == "vocabulary"
        return self.packing(spec) if self.packing and is_frozen and is_large else None

    def dtype(self, spec: TensorSpec) -> str:
        """Of a new parameter. `amp.cast_weights` decides about small ones, by their layers."""
        if spec.role in ("norm", "vector", "router"):
            return "float32"
        if spec.origin is Origin.FROZEN_BASE:
            return self.precision.frozen_base
        # Without random initial values, a module may set its own, which the master then takes.
        return self.precision.weights if spec.std else "float32"

    def bytes_each(self, spec: TensorSpec) -> float:
        packed = self.packed_type(spec)
        return bytes_per_weight(packed) if packed else bytes_of(self.dtype(spec))
