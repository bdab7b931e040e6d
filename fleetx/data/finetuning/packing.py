"""Finetuning samples. A micro-batch holds its examples end to end, so nothing is padding."""

import hashlib
from bisect import bisect_left, insort
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetx.data.order import sample_order
from fleetx.data.samples import Samples
from fleetx.data.tokenizers.base import Ids

Numbers = NDArray[np.int64]


class Example(NamedTuple):
    tokens: Ids
    scored: Ids  # the places at which the model predicts
    targets: NDArray[Any]  # for each of those


@dataclass(frozen=True)
class PackedBatch:
    tokens: Numbers
    samples: Numbers  # for each token, its sample within the micro-batch,
    offsets: Numbers  # its place in that sample,
    positions: Numbers  # and its place in its example
    scored: Numbers
    targets: NDArray[Any]

    @property
    def labels(self) -> Numbers:
        """[1, tokens]: each place's target, or -1."""
        labels = np.full((1, len(self.tokens)), -1, np.int64)
        labels[0, self.scored] = self.targets
        return labels

    @property
    def target_counts(self) -> Numbers:
        """What each sample adds to the count by which the loss is divided."""
        return np.bincount(self.samples[self.scored], minlength=self.samples.max() + 1)

    @property
    def examples(self) -> Numbers:
        """[1, tokens]: the number of each token's example. Padding comes after the last."""
        return np.cumsum(self.positions == 0)[None] - 1

    def padded(self, length: int) -> "PackedBatch":
        """With copies of the first token, whose activations then raise no quantization scale."""
        index = np.arange(length)
        index[len(self.tokens) :] = 0
        names = ("tokens", "samples", "offsets", "positions")
        return replace(self, **{name: getattr(self, name)[index] for name in names})


class PackedSamples(Samples):
    def __init__(
        self, name: str, samples: list[list[Example]], unit: int, shuffle_seed: int | None
    ) -> None:
        """A batch's length is a multiple of `unit`, for the ranks that divide its tokens."""
        self._name, self._samples, self._unit = name, samples, unit
        self._seed = shuffle_seed
        self._lengths = np.array([sum(len(x.tokens) for x in sample) for sample in samples])
        self.example_count = sum(map(len, samples))
        self.tokens_per_sample = round(self._lengths.mean())
        self.attention_span = int(self._lengths.sum()) // self.example_count

    def __len__(self) -> int:
        return len(self._samples)

    def batch(self, positions: range) -> PackedBatch:
        chosen = self._indices(positions)
        examples = [example for index in chosen for example in self._samples[index]]
        lengths = [len(example.tokens) for example in examples]
        starts = np.cumsum([0, *lengths[:-1]])
        batch = PackedBatch(
            tokens=np.concatenate([example.tokens for example in examples], dtype=np.int64),
            samples=np.repeat(np.arange(len(chosen)), self._lengths[chosen]),
            offsets=np.concatenate([np.arange(length) for length in self._lengths[chosen]]),
            positions=np.concatenate([np.arange(length) for length in lengths]),
            scored=np.concatenate([x.scored + at for x, at in zip(examples, starts, strict=True)]),
            targets=np.concatenate([example.targets for example in examples]),
        )
        return batch.padded(-(-sum(lengths) // self._unit) * self._unit)

    def same_shape(self, batches: list[PackedBatch]) -> list[PackedBatch]:
        longest = max(len(batch.tokens) for batch in batches)
        return [batch.padded(longest) for batch in batches]

    def token_count(self, positions: range) -> int:
        return int(self._lengths[self._indices(positions)].sum())

    def identity(self) -> dict[str, Any]:
        content = f"{self.example_count} examples, {self._lengths.sum()} tokens #{self.digest}"
        return {"content": content, "samples": len(self), "shuffle": self._seed is not None}

    def describe(self) -> str:
        packed = f" in {len(self):,} sequences" if len(self) < self.example_count else ""
        count = f"{self.example_count:,} example{'s' * (self.example_count > 1)}"
        return f"{count}{packed}, {self._lengths.sum():,} tokens, from {self._name}"

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for sample in self._samples:
            digest.update(b"".join(part.tobytes() for example in sample for part in example))
        return digest.hexdigest()[:12]

    def _indices(self, positions: range) -> Numbers:
        return sample_order(positions, len(self), self._seed)


def pack(examples: list[Example], length: int) -> list[list[Example]]:
    """From the longest down, each goes to the fullest sequence that has room for it."""
    sequences: list[list[Example]] = []
    free: list[tuple[int, int]] = []  # the room in a sequence and its number, in order
    for example in sorted(examples, key=lambda example: -len(example.tokens)):
        place = bisect_left(free, (len(example.tokens), 0))
        room, number = free.pop(place) if place < len(free) else (length, len(sequences))
        if number == len(sequences):
            sequences.append([])
        sequences[number].append(example)
        insort(free, (room - len(example.tokens), number))
    return sequences
