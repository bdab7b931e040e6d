"""The precision policy: the one object that says which types a run computes in."""

from dataclasses import dataclass

from fleetx.config.schema import MixedPrecisionConfig

_FULL = "float32"


@dataclass(frozen=True)
class PrecisionPolicy:
    """The default is float32 throughout. Gradients, optimizer state and checkpoints always are."""

    weights: str = _FULL  # as the model holds them; 16-bit weights have float32 masters
    matmuls: str = _FULL  # their inputs, and so the activations that are kept for backward
    initial_loss_scale: float | None = None  # None if the loss is not scaled
    float32_ops: frozenset[str] = frozenset()  # exceptions, by Paddle's names
    low_precision_ops: frozenset[str] = frozenset()

    @classmethod
    def of(cls, config: MixedPrecisionConfig, on_gpu: bool) -> "PrecisionPolicy":
        """Paddle has no mixed precision on a CPU."""
        if not (config.enable and on_gpu):
            return cls()
        weights = config.dtype if config.level == "O2" else _FULL
        return cls(
            weights=weights,
            matmuls=config.dtype,
            initial_loss_scale=config.scale_loss if config.dtype == "float16" else None,
            float32_ops=frozenset(config.custom_black_list),
            low_precision_ops=frozenset(config.custom_white_list),
        )

    @property
    def is_mixed(self) -> bool:
        return self.matmuls != _FULL

    @property
    def has_masters(self) -> bool:
        return self.weights != _FULL

    @property
    def amp_level(self) -> str:
        return "O2" if self.has_masters else "O1"

    def __str__(self) -> str:
        return f"{self.matmuls}, {self.amp_level}" if self.is_mixed else _FULL


def bytes_of(dtype: str) -> int:
    return 4 if dtype == _FULL else 2
