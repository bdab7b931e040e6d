"""What the engine needs of a data set."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class EarlierData:
    """What a run trained on until `Engine.save_load.new_data` gave it other data."""

    identity: dict[str, Any]
    taken: int  # samples
    epoch_size: int


class Samples(ABC):
    """An endless sequence of samples, in epochs of `len(self)`."""

    tokens_per_sample: int = 1
    attention_span: int | None = None  # the mean length of the examples, if a sample packs several

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batch(self, positions: range) -> Any:
        """The samples at these places, for `Module.step`. It may run on another thread.

        The result must depend on the places alone: that is what makes a run the same in every
        layout and after a resume.
        """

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


def in_epochs(count: float) -> str:
    shown = f"{count:.3g}" if count < 100 else f"{count:,.0f}"
    return f"{shown} epoch{'s' * (shown != '1')}"


def data_identities(data: Mapping[Any, Samples]) -> dict[str, Any]:
    """What ranks that have read these splits on their own must agree on."""
    return {
        f"{split} data, {key}": value
        for split, samples in data.items()
        for key, value in (samples.identity() | {"length": len(samples)}).items()
    }
