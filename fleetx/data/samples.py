"""What the engine needs of a data set, and the order of samples, which is computed on demand."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetx.common.errors import InputError
from fleetx.common.hashing import key_of, mix
from fleetx.config import Config
from fleetx.config.data_section import Split
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.data.tokenizers.chat_template import ChatTemplate
from fleetx.distributed.control.plane import ControlPlane

_FEISTEL_ROUNDS = 6


@dataclass(frozen=True)
class EarlierData:
    """What a run trained on until `Engine.save_load.new_data` gave it other data."""

    identity: dict[str, Any]
    taken: int  # samples
    epoch_size: int


class Part(NamedTuple):
    """One source of held-out samples. Its scores are those that it would get alone."""

    name: str
    samples: "Samples"
    weight: float | None  # in the overall loss; if None, its number of targets


class Samples(ABC):
    """An endless sequence of samples, in epochs of `len(self)`."""

    tokens_per_sample: int = 1
    attention_span: int | None = None  # the mean length of the examples, if a sample packs several
    longest: int | None = None  # the most tokens of a sample, if they differ
    source_parts: Sequence[Part] = ()  # which an evaluation scores in place of the whole

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batch(self, positions: range) -> Any:
        """The samples at these places, for `Module.step`. It may run on another thread.

        The result must depend on the places alone: that is what makes a run the same in every
        layout and after a resume.
        """

    def scored_sets(self) -> list["Samples"]:
        """What an evaluation goes through."""
        return [part.samples for part in self.source_parts] or [self]

    def token_count(self, positions: range) -> int:
        """For the speed in the log."""
        return len(positions) * self.tokens_per_sample

    def same_shape(self, batches: list[Any]) -> list[Any]:
        """Pads a step's micro-batches, which a pipeline needs in one shape."""
        return batches

    def shape_of(self, batch: Any) -> Hashable | None:
        """Equal for batches whose hidden states have one shape, which a pipeline then need not
        exchange again. None if that is unknown."""
        return None

    def identity(self) -> dict[str, Any]:
        """JSON values that a resumed run must share with the stored one."""
        return {"samples": len(self)}

    def follow(self, earlier: Sequence[EarlierData]) -> None:  # noqa: B027
        """Lets a blend go on where the earlier data left the sources that it keeps."""

    def describe(self) -> str:
        """A line for the table of settings."""
        return f"{len(self):,} samples"

    def describe_sources(self, taken: int | None) -> list[str]:
        """More lines, for a run that takes so many samples, if it has an end."""
        return []


class Dataset(ABC):
    """One kind of rows. It turns the `Data` section into each split's samples."""

    has_chats = False  # known once the training samples are made

    def __init__(self, config: Config, tokenizer: Tokenizer | None, control: ControlPlane) -> None:
        self.config, self._tokenizer, self._control = config, tokenizer, control
        self.files: dict[str, bytes] = {}  # that checkpoints need, to read the rows alike

    @property
    def tokenizer(self) -> Tokenizer:
        if not self._tokenizer:  # only token files can be read without one
            raise InputError(f"{self.config.objective} needs a tokenizer; set Model.tokenizer")
        return self._tokenizer

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.config.model.chat_day)

    @abstractmethod
    def samples(self, split: Split) -> Samples | None: ...


def in_epochs(count: float) -> str:
    shown = f"{count:.3g}" if count < 100 else f"{count:,.0f}"
    return "1 epoch" if shown == "1" else f"{shown} epochs"


def data_identities(data: Mapping[Any, Samples]) -> dict[str, Any]:
    """What ranks that have read these splits on their own must agree on."""
    return {
        f"{split} data, {key}": value
        for split, samples in data.items()
        for key, value in (samples.identity() | {"length": len(samples)}).items()
    }


def sample_order(positions: range, count: int, seed: int | None) -> NDArray[np.int64]:
    """Which of `count` samples each position takes. With a seed, each epoch has its own order."""
    return sample_indices(np.array(positions), count, None if seed is None else order_key(seed, 0))


def sample_indices(positions: NDArray[np.int64], size: int, key: int | None) -> NDArray[np.int64]:
    """The samples at these places of an endless run, in which each epoch has all `size` once.

    With a key, each epoch has its own random order: a Feistel network permutes the numbers below
    a power of four, and is applied again until the result falls below `size`.
    """
    epochs, indices = np.divmod(positions, size)
    if key is None:
        return indices
    half_bits = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    epoch_keys = mix(np.array([key], np.uint64), epochs)
    round_keys = mix(epoch_keys, np.arange(_FEISTEL_ROUNDS)[:, None])
    values, pending = indices.astype(np.uint64), np.arange(len(indices))
    while len(pending):
        left, right = values[pending] >> half_bits, values[pending] & mask
        for keys in round_keys[:, pending]:
            left, right = right, left ^ (mix(keys, right) & mask)
        values[pending] = left << half_bits | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def order_key(seed: int, source: int) -> int:
    return key_of(seed, "order", source)
