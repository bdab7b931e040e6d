"""The frequencies of rotary positions (RoPE), and their scaling for long contexts."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
_ORIGINAL = "original_max_position_embeddings"
# Each type of scaling, with its keys besides `factor`.
ROPE_KEYS = {
    "linear": (),
    "llama3": (_ORIGINAL, "low_freq_factor", "high_freq_factor"),
    "yarn": (
        *(_ORIGINAL, "attention_factor", "beta_fast", "beta_slow", "truncate"),
        *("mscale", "mscale_all_dim"),
    ),
    "longrope": (_ORIGINAL, "attention_factor", "short_factor", "long_factor"),
}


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
    mscale: float | None = None
    mscale_all_dim: float | None = None
    short_factor: tuple[float, ...] | None = None
    long_factor: tuple[float, ...] | None = None

    @property
    def amplitude(self) -> float:
        """It lengthens the turned channels, to keep attention as sharp over more positions."""
        if self.attention_factor or self.rope_type not in ("yarn", "longrope"):
            return self.attention_factor or 1.0
        if self.rope_type == "longrope":
            original = max(self.original_max_position_embeddings or 0, 2)
            return math.sqrt(1 + math.log(max(self.factor, 1), original))
        if self.mscale and self.mscale_all_dim:
            return self.sharpening(self.mscale) / self.sharpening(self.mscale_all_dim)
        return self.sharpening(1)

    @property
    def border(self) -> int | None:
        """LongRoPE turns all tokens of a longer sequence by other angles."""
        return self.original_max_position_embeddings if self.rope_type == "longrope" else None

    def sharpening(self, weight: float | None) -> float:
        return 1 + 0.1 * (weight or 0) * math.log(max(self.factor, 1))

    def stretched(self, positions: int) -> int:
        """The length that a model with these `max_position_embeddings` is scaled to."""
        original = self.original_max_position_embeddings or positions
        if self.rope_type == "llama3" and positions > original:
            return positions  # Llama 3.2's factor reaches beyond the length that it learnt
        return max(positions, int(self.factor * original))

    def shrunk(self, length: int, size: int) -> "RopeScaling":
        """For a small copy, with this original length and so many turned channels."""
        return replace(
            self,
            original_max_position_embeddings=self.original_max_position_embeddings and length,
            short_factor=self.short_factor and self.short_factor[-size // 2 :],
            long_factor=self.long_factor and self.long_factor[-size // 2 :],
        )

    def as_dict(self) -> dict[str, Any]:
        given = ((key, value) for key, value in asdict(self).items() if value is not None)
        return {key: list(value) if isinstance(value, tuple) else value for key, value in given}


@dataclass(frozen=True)
class RopeSpec:
    """It turns a head's first `size` channels. Channel i pairs with channel i + size / 2."""

    head_size: int
    theta: float = 1e4
    scaling: RopeScaling | None = None
    gain: float = 1.0  # multiplies queries and keys
    share: float = 1.0  # of the channels, those that turn
    interleaved: bool = False  # channel 2i pairs with 2i + 1 instead
    is_proportional: bool = False  # all channels pair, and the fastest `share` of the pairs turn

    @property
    def size(self) -> int:
        return self.head_size if self.is_proportional else int(self.head_size * self.share)

    def frequencies(self, is_long: bool = False) -> Floats:
        """Each pair's angle per position. In float32, which is what published models learnt.

        A sequence `is_long` if it has more tokens than the scaling's `border`.
        """
        exponents = np.arange(0, self.size, 2, dtype=np.float32) / (self.size or 1)
        periods = (np.float32(self.theta) ** exponents).astype(np.float32)
        plain: Floats = np.reciprocal(periods)
        if self.is_proportional:
            plain[int(self.share * self.head_size // 2) :] = 0
        if self.scaling is None:
            return plain
        if self.scaling.border:
            factors = self.scaling.long_factor if is_long else self.scaling.short_factor
            return np.reciprocal(np.array(factors, np.float32) * periods)
        slowed = self._slowed_share(self.scaling, plain)
        return (plain * (1 - slowed + slowed / self.scaling.factor)).astype(np.float32)

    @property
    def amplitude(self) -> float:
        """It multiplies the channels that turn. The others get only the gain."""
        return self.gain * (self.scaling.amplitude if self.scaling else 1.0)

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
            self.size / 2 * math.log(length / (math.tau * turns), self.theta)
            for turns in (scaling.beta_fast or 32, scaling.beta_slow or 1)
        )
        if scaling.truncate is not False:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, self.size - 1)
        return ((np.arange(len(plain)) - first) / (last - first or 1e-3)).clip(0, 1)
