"""Pretraining samples: consecutive windows of one or more token streams."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fleetx.data.batching import Unit
from fleetx.data.samples import Blend, EarlierData, Samples, in_epochs, order_key, sample_indices

if TYPE_CHECKING:  # the layers import this file, and inference needs no preprocessing
    from fleetx.data.pretraining.corpus import Corpus


@dataclass(frozen=True)
class TokenBatch:
    tokens: NDArray[np.int64]  # [batch, length]
    labels: NDArray[np.int64]  # the tokens that follow; a negative one does not count
    starts: NDArray[np.bool_] | None = None  # of the documents, if each attends only to itself
    values: dict[str, Any] = field(default_factory=dict)  # from an objective's `prepare`
    group_size: ClassVar[int] = 1

    @property
    def examples(self) -> NDArray[np.int64]:
        """The number of each token's example, which is its row."""
        return np.indices(self.tokens.shape)[0]

    def counts(self, unit: Unit) -> NDArray[np.int64]:
        """For each sample."""
        return (self.labels >= 0).sum(1) if unit == "targets" else np.ones(len(self.tokens), int)


@dataclass(frozen=True)
class Source:
    corpus: "Corpus"
    tokens: range  # the part of the corpus that this split has
    weight: float

    def sample_count(self, length: int) -> int:
        return max(0, len(self.tokens) - 1) // length


class TokenWindows(Samples):
    """Sample i of a source is its tokens from i x length to (i + 1) x length, both included."""

    def __init__(
        self, sources: list[Source], length: int, shuffle_seed: int | None, end_of_text: int | None
    ) -> None:
        self.sources, self.tokens_per_sample = sources, length
        self._seed, self._end_of_text = shuffle_seed, end_of_text
        self._orders, self._skipped = list(range(len(sources))), [0] * len(sources)
        self._blend = Blend([source.weight for source in sources])
        total = sum(source.weight for source in sources)
        self._shares = [source.weight / total for source in sources]

    def __len__(self) -> int:
        return sum(source.sample_count(self.tokens_per_sample) for source in self.sources)

    def batch(self, positions: range) -> TokenBatch:
        length = self.tokens_per_sample
        owners, places = np.array([self._blend.locate(position) for position in positions]).T
        windows = np.empty((len(positions), length + 1), np.int64)
        is_start = np.zeros((len(positions), length), bool)
        for number in np.unique(owners).tolist():
            source, rows = self.sources[number], np.flatnonzero(owners == number)
            key = None if self._seed is None else order_key(self._seed, self._orders[number])
            own = places[rows] + self._skipped[number]
            indices = sample_indices(own, source.sample_count(length), key)
            starts = source.tokens.start + indices * length
            windows[rows] = source.corpus.read(starts.tolist(), length + 1)
            if self._end_of_text is not None:
                is_start[rows, 1:] = windows[rows, :-2] == self._end_of_text
                for row, start in zip(rows, starts, strict=True):
                    is_start[row, source.corpus.starts_of_documents(start, length)] = True
        tokens, labels = windows[:, :-1].copy(), windows[:, 1:].copy()
        return TokenBatch(tokens, labels, None if self._end_of_text is None else is_start)

    def shape_of(self, batch: TokenBatch) -> tuple[int, ...]:
        return batch.tokens.shape

    def identity(self) -> dict[str, Any]:
        return {
            "content": [f"{len(s.corpus)} tokens #{s.corpus.fingerprint}" for s in self.sources],
            "checksum": [source.corpus.checksum for source in self.sources],
            "split": [f"tokens {s.tokens.start} to {s.tokens.stop}" for s in self.sources],
            "weights": [round(share, 12) for share in self._shares],
            "max_seq_len": self.tokens_per_sample,
            "shuffle": self._seed is not None,
            "mask_documents": self._masking(),
        }

    def follow(self, earlier: Sequence[EarlierData]) -> None:
        """A source that the run has read before goes on in the order that it first had."""
        own = _parts_of(self.identity())
        for data in reversed(earlier):
            taken = Blend(data.identity.get("weights", [])).taken(data.taken)
            for order, part in enumerate(_parts_of(data.identity)):
                if part in own:
                    self._orders[own.index(part)] = order
                    self._skipped[own.index(part)] += taken[order]

    def describe(self) -> str:
        names = [
            source.corpus.name
            + (f" ({len(source.corpus.files)} files)" if len(source.corpus.files) > 1 else "")
            + (f" {share:.0%}" if len(self.sources) > 1 else "")
            for source, share in zip(self.sources, self._shares, strict=True)
        ]
        masked = "" if self._end_of_text is None else ", documents masked"
        return f"{len(self):,} samples of {self.tokens_per_sample} from {', '.join(names)}{masked}"

    def describe_sources(self, taken: int | None) -> list[str]:
        lines = []
        for source, share in zip(self.sources, self._shares, strict=True):
            epochs = share / source.sample_count(self.tokens_per_sample)
            use = "" if taken is None else f"; the run takes {in_epochs(taken * epochs)}"
            lines.append(f"{source.corpus.name}: {source.corpus.describe()}{use}")
        return lines

    def _masking(self) -> str | bool | None:
        if self._end_of_text is None:
            return None  # as runs without the key
        by_index = any(x.corpus.has_borders_beyond(self._end_of_text) for x in self.sources)
        return "also at the index's borders" if by_index else True


def _parts_of(identity: dict[str, Any]) -> list[tuple[Any, ...]]:
    """What decides each source's samples. A run may have begun on data of another kind."""
    sources = zip(identity["content"], identity.get("split", []), strict=False)
    return [(*source, identity["max_seq_len"], identity["shuffle"]) for source in sources]
