"""Pretraining samples: consecutive windows of one or more token streams."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fleetx.data.batching import Unit
from fleetx.data.blend import BlendOrder
from fleetx.data.samples import EarlierData, Samples, in_epochs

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
    name: str | None = None  # in the reports, if it gets scores of its own

    def sample_count(self, length: int) -> int:
        return max(0, len(self.tokens) - 1) // length


class TokenWindows(Samples):
    """Sample i of a source is its tokens from i x length to (i + 1) x length, both included."""

    def __init__(
        self, sources: list[Source], length: int, shuffle_seed: int | None, end_of_text: int | None
    ) -> None:
        self.sources, self.tokens_per_sample, self._end_of_text = sources, length, end_of_text
        sizes = [source.sample_count(length) for source in sources]
        self._order = BlendOrder(sizes, [source.weight for source in sources], shuffle_seed)

    def __len__(self) -> int:
        return sum(self._order.sizes)

    def batch(self, positions: range) -> TokenBatch:
        length = self.tokens_per_sample
        owners, indices = self._order.at(positions)
        windows = np.empty((len(positions), length + 1), np.int64)
        is_start = np.zeros((len(positions), length), bool)
        for number in np.unique(owners).tolist():
            source, rows = self.sources[number], np.flatnonzero(owners == number)
            starts = source.tokens.start + indices[rows] * length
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
            "weights": self._order.stored_weights,
            "max_seq_len": self.tokens_per_sample,
            "shuffle": self._order.seed is not None,
            "mask_documents": self._masking(),
        }

    def follow(self, earlier: Sequence[EarlierData]) -> None:
        self._order.follow(self.identity(), earlier, _sources_of)

    def describe(self) -> str:
        names = [
            source.corpus.name
            + (f" ({len(source.corpus.files)} files)" if len(source.corpus.files) > 1 else "")
            + (f" {share:.0%}" if len(self.sources) > 1 else "")
            for source, share in zip(self.sources, self._order.shares, strict=True)
        ]
        masked = "" if self._end_of_text is None else ", documents masked"
        return f"{len(self):,} samples of {self.tokens_per_sample} from {', '.join(names)}{masked}"

    def describe_sources(self, taken: int | None) -> list[str]:
        lines = []
        for source, epochs in zip(self.sources, self._order.epochs(taken or 0), strict=True):
            use = "" if taken is None else f"; the run takes {in_epochs(epochs)}"
            lines.append(f"{source.corpus.name}: {source.corpus.describe()}{use}")
        return lines

    def _masking(self) -> str | bool | None:
        if self._end_of_text is None:
            return None  # as runs without the key
        by_index = any(x.corpus.has_borders_beyond(self._end_of_text) for x in self.sources)
        return "also at the index's borders" if by_index else True


def _sources_of(identity: dict[str, Any]) -> list[tuple[Any, ...]]:
    """What decides each source's samples. A run may have begun on data of another kind."""
    sources = zip(identity["content"], identity.get("split", []), strict=False)
    return [(*source, identity["max_seq_len"], identity["shuffle"]) for source in sources]
