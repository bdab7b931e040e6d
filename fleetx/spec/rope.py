"""The frequencies of rotary positions (RoPE), and their scaling for long contexts."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class RopeScaling:
    """The fields are those of `rope_scaling` in Hugging Face's config.json."""

    rope_type: str
    factor: float
    original_max_position_embeddings: int | None = None
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    attention_factor: float | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None
    truncate: bool | None = None

    def stretched(self, positions: int) -> int:
        """The length that a model with these `max_position_embeddings` is scaled to."""
        original = self.original_max_position_embeddings or positions
        if self.rope_type == "llama3" and positions > original:
            return positions  # Llama 3.2's factor reaches beyond the length that it learnt
        return max(positions, int(self.factor * original))

    @property
    def has_usual_ramp(self) -> bool:
        """Whether YaRN's options have their defaults."""
        ramp = self.beta_slow or 1, self.beta_fast or 32, self.truncate is not False
        return ramp == (1, 32, True) and not self.attention_factor

    def as_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}


@dataclass(frozen=True)
class RopeSpec:
    """Channel i of a head pairs with channel i + head_size / 2."""

    head_size: int
    theta: float = 1e4
    scaling: RopeScaling | None = None
    gain: float = 1.0  # multiplies queries and keys

    def frequencies(self) -> Floats:
        """Each pair's angle per position. In float32, which is what published models learnt."""
        exponents = np.arange(0, self.head_size, 2, dtype=np.float32) / self.head_size
        plain: Floats = np.reciprocal(np.float32(self.theta) ** exponents)
        if self.scaling is None:
            return plain
        slowed = self._slowed_share(self.scaling, plain)
        return (plain * (1 - slowed + slowed / self.scaling.factor)).astype(np.float32)

    @property
    def amplitude(self) -> float:
        """YaRN lengthens queries and keys, to keep attention as sharp over more positions."""
        if (scaling := self.scaling) is None or scaling.rope_type != "yarn":
            return self.gain
        return self.gain * (scaling.attention_factor or yarn_amplitude(scaling.factor))

    def _slowed_share(self, scaling: RopeScaling, plain: Floats) -> NDArray[Any]:
        """For each pair: 1 where its frequency is divided by the factor, and 0 where it is kept."""
        if scaling.rope_type == "linear":
            return np.ones_like(plain)
        length = scaling.original_max_position_embeddings or 0
        if scaling.rope_type == "llama3":
            low, high = scaling.low_freq_factor or 1, scaling.high_freq_factor or 4
            return 1 - ((plain * length / math.tau - low) / (high - low)).clip(0, 1)
        # The pairs that make so many turns within the original length.
        first, last = (
            self.head_size / 2 * math.log(length / (math.tau * turns), self.theta)
            for turns in (scaling.beta_fast or 32, scaling.beta_slow or 1)
        )
        if scaling.truncate is not False:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, self.head_size - 1)
        return ((np.arange(len(plain)) - first) / (last - first or 1e-3)).clip(0, 1)


def yarn_amplitude(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))
