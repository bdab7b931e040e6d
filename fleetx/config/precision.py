"""The precision policy: the one object that says which types a run computes in."""

from dataclasses import dataclass

from fleetx.common.machine import bfloat16_mode, has_bfloat16, uses_kernels
from fleetx.config.schema import MixedPrecisionConfig

_FULL = "float32"
NEEDS_KERNELS = "bfloat16 on a CPU needs fleetx's kernels"
# The first compute capability with each type. On an older GPU Paddle's autocast turns itself off.
_FIRST_CAPABILITY = {"float16": (7, 0), "bfloat16": (8, 0)}


@dataclass(frozen=True)
class PrecisionPolicy:
    """The default is float32 throughout. Gradients, optimizer state and checkpoints always are."""

    weights: str = _FULL  # as the model holds them; 16-bit weights have float32 masters
    matmuls: str = _FULL  # their inputs, and so the activations that are kept for backward
    frozen_base: str = _FULL  # the matrices under a LoRA adapter, which need no masters
    on_gpu: bool = True  # where Paddle's autocast does the work
    initial_loss_scale: float | None = None  # None if the loss is not scaled
    float32_ops: frozenset[str] = frozenset()  # exceptions, by Paddle's names
    low_precision_ops: frozenset[str] = frozenset()

    @classmethod
    def of(cls, config: MixedPrecisionConfig, on_gpu: bool) -> "PrecisionPolicy":
        if not config.enable or (not on_gpu and why_float32_on_cpu(config)):
            return cls()
        narrow = config.dtype if config.level == "O2" else _FULL
        if not on_gpu:  # its matmuls round a weight as they pack it, so a copy would only cost
            return cls(matmuls=config.dtype, frozen_base=narrow, on_gpu=False)
        return cls(
            weights=narrow,
            matmuls=config.dtype,
            frozen_base=narrow,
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
        return (
            f"{self.matmuls}, {self.amp_level}" if self.is_mixed and self.on_gpu else self.matmuls
        )


def why_float32_on_cpu(config: MixedPrecisionConfig) -> str | None:
    """What keeps this machine's CPU from the mixed precision that is asked for, if anything."""
    mode = bfloat16_mode()
    if config.dtype != "bfloat16":
        return f"{config.dtype} needs a GPU"
    if mode == "off":
        return "FLEETX_BFLOAT16 is off"
    if mode != "emulate" and not has_bfloat16():
        return "this CPU has no bfloat16 instructions"
    return None if uses_kernels() else NEEDS_KERNELS


def why_float32_on_gpu(config: MixedPrecisionConfig, capability: tuple[int, int]) -> str | None:
    if config.dtype in gpu_types(capability):
        return None
    return f"this GPU (sm_{capability[0]}{capability[1]}) has no {config.dtype}"


def gpu_types(capability: tuple[int, int]) -> frozenset[str]:
    """The 16-bit types that such a GPU computes in."""
    return frozenset(dtype for dtype, first in _FIRST_CAPABILITY.items() if capability >= first)


def bytes_of(dtype: str) -> int:
    return 4 if dtype == _FULL else 2
