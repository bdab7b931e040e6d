"""Finetuning samples. A micro-batch holds its examples end to end, so nothing is padding."""

import hashlib
from array import array
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from heapq import heappop, heappush
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetx.common.errors import InputError, counted
from fleetx.config.fields import as_list
from fleetx.data.batching import Unit
from fleetx.data.blend import BlendOrder
from fleetx.data.samples import EarlierData, Samples, in_epochs, sample_order
from fleetx.data.tokenizers.base import Ids

Numbers = NDArray[np.int64]


class NoExamplesError(InputError):
    """The rows are well formed, but leave nothing to learn or to score."""


class Example(NamedTuple):
    tokens: Ids
    scored: Ids  # the places at which the model predicts
    targets: NDArray[Any]  # for each of those

    @classmethod
    def predicting(cls, tokens: Ids, places: NDArray[np.integer]) -> "Example":
        """The token after each of these places."""
        return cls(tokens, places.astype(np.int32), tokens[places + 1])

    @classmethod
    def answering(cls, prompt: Sequence[int], answer: Sequence[int]) -> "Example":
        tokens = np.array([*prompt, *answer], np.int32)
        example = cls.predicting(tokens, np.arange(len(prompt), len(tokens)) - 1)
        return example._replace(tokens=tokens[:-1])  # the last one predicts nothing

    def cut(self, length: int) -> "Example | None":
        """Up to the last target that `length` tokens predict; None if they predict none."""
        if not (count := self.scored.searchsorted(length)):
            return None
        scored = self.scored[:count]
        return Example(self.tokens[: scored[-1] + 1], scored, self.targets[:count])

    def parted(self, border: int | None) -> list["Example"]:
        """The targets that `border` tokens predict get an example of their own."""
        if border is None or not self.scored[0] < border <= self.scored[-1]:
            return [self]
        first = self.cut(border)
        assert first
        count = len(first.scored)
        return [first, Example(self.tokens, self.scored[count:], self.targets[count:])]


class Prompt(NamedTuple):
    """A row that the model is to answer."""

    where: str  # its file and line
    given: str | list[dict[str, Any]]  # a text, or a chat's messages
    ids: list[int]
    reference: str | None  # the right answer
    columns: dict[str, Any]  # its other fields

    @property
    def is_chat(self) -> bool:
        return not isinstance(self.given, str)


class Examples(NamedTuple):
    """The examples of all samples, end to end. Each array of bounds starts with 0."""

    tokens: Ids
    scored: Ids
    targets: NDArray[Any]
    token_bounds: Numbers  # where each example ends in `tokens`,
    target_bounds: Numbers  # and in `scored` and `targets`
    sample_bounds: Numbers  # where each sample ends among the examples
    sha256: NDArray[np.uint8]  # of the examples in order

    @classmethod
    def of(cls, samples: Iterable[Iterable[Example]]) -> "Examples":
        parts, digest = [bytearray() for _ in Example._fields], hashlib.sha256()
        tokens, targets, examples = bounds = [array("q", [0]) for _ in range(3)]
        example = Example(*np.zeros((3, 0), np.int32))  # gives the types if there is none
        for sample in samples:
            for example in sample:
                for part, values in zip(parts, example, strict=True):
                    part += (content := values.tobytes())
                    digest.update(content)
                tokens.append(tokens[-1] + len(example.tokens))
                targets.append(targets[-1] + len(example.targets))
            examples.append(len(tokens) - 1)
        flat = [np.frombuffer(x, last.dtype) for x, last in zip(parts, example, strict=True)]
        flat += [np.frombuffer(x, np.int64) for x in bounds]
        return cls._make([*flat, np.frombuffer(digest.digest(), np.uint8)])

    @classmethod
    def joined(cls, sets: Sequence["Examples"]) -> "Examples":
        *fields, digests = zip(*sets, strict=True)
        flat = [*map(np.concatenate, fields[:3]), *map(joined_bounds, fields[3:])]
        digest = hashlib.sha256(np.concatenate(digests).tobytes()).digest()
        return cls._make([*flat, np.frombuffer(digest, np.uint8)])

    def at(self, number: int) -> Example:
        tokens = slice(self.token_bounds[number], self.token_bounds[number + 1])
        targets = slice(self.target_bounds[number], self.target_bounds[number + 1])
        return Example(self.tokens[tokens], self.scored[targets], self.targets[targets])

    def packed(self, length: int) -> "Examples":
        """As few samples as `pack` makes of them."""
        sequences = pack(np.diff(self.token_bounds), length)
        return Examples.of(map(self.at, numbers) for numbers in sequences)


def joined_bounds(sets: Iterable[Numbers]) -> Numbers:
    """For arrays that are put end to end."""
    return np.concatenate([[0], *map(np.diff, sets)]).cumsum()


@dataclass(frozen=True)
class PackedBatch:
    tokens: Numbers
    samples: Numbers  # for each token, its sample within the micro-batch,
    offsets: Numbers  # its place in that sample,
    positions: Numbers  # and its place in its example
    scored: Numbers
    targets: NDArray[Any]
    contents: Mapping[int, Sequence[Example]]  # of each sample, by its position in the run
    group_size: int = 1  # so many examples in a row have one prompt
    reference: NDArray[np.float32] | None = None  # each example's log-probability before training
    prompts: Mapping[int, Prompt] = field(default_factory=dict)  # by position, for such rows
    values: dict[str, Any] = field(default_factory=dict)  # from an objective's `prepare`

    @classmethod
    def of(
        cls, contents: Mapping[int, Sequence[Example]], unit: int, group_size: int
    ) -> "PackedBatch":
        """Its length is a multiple of `unit`, for the ranks that divide its tokens."""
        examples = [example for sample in contents.values() for example in sample]
        lengths = [len(example.tokens) for example in examples]
        sizes = [sum(len(example.tokens) for example in sample) for sample in contents.values()]
        starts = np.cumsum([0, *lengths[:-1]])
        batch = cls(
            tokens=np.concatenate([example.tokens for example in examples], dtype=np.int64),
            samples=np.repeat(np.arange(len(sizes)), sizes),
            offsets=np.concatenate([np.arange(size) for size in sizes]),
            positions=np.concatenate([np.arange(length) for length in lengths]),
            scored=np.concatenate([x.scored + at for x, at in zip(examples, starts, strict=True)]),
            targets=np.concatenate([example.targets for example in examples]),
            contents=contents,
            group_size=group_size,
        )
        return batch.padded(-(-sum(lengths) // unit) * unit)

    @property
    def labels(self) -> Numbers:
        """[1, tokens]: each place's target, or -1."""
        labels = np.full((1, len(self.tokens)), -1, np.int64)
        labels[0, self.scored] = self.targets
        return labels

    @property
    def examples(self) -> Numbers:
        """[1, tokens]: the number of each token's example. Padding comes after the last."""
        return np.cumsum(self.positions == 0)[None] - 1

    @property
    def unpadded_size(self) -> int:
        """Padding repeats the first token, which alone has that sample and offset."""
        is_first = (self.samples == 0) & (self.offsets == 0)
        return len(self.tokens) + 1 - int(is_first.sum())

    def counts(self, unit: Unit) -> Numbers:
        """For each sample."""
        if unit == "targets":
            return np.bincount(self.samples[self.scored], minlength=len(self.contents))
        examples = np.array([len(sample) for sample in self.contents.values()])
        return examples // self.group_size if unit == "prompts" else examples

    def padded(self, length: int) -> "PackedBatch":
        """With copies of the first token, whose activations then raise no quantization scale."""
        index = np.arange(length)
        index[len(self.tokens) :] = 0
        names = ("tokens", "samples", "offsets", "positions")
        return replace(self, **{name: getattr(self, name)[index] for name in names})


class PackedSamples(Samples):
    reference: NDArray[np.float32] | None = None  # for each example, in the order of the files
    _order: BlendOrder | None = None  # of a blend
    _sources: Sequence[tuple[str, str]] = ()  # each one's content and description

    def __init__(
        self, name: str, examples: Examples, unit: int, seed: int | None, group_size: int = 1
    ) -> None:
        self._name, self.examples, self._unit = name, examples, unit
        self._seed, self.group_size = seed, group_size
        self.noun = "pair" if group_size == 2 else "example"
        self._lengths = np.diff(examples.token_bounds[examples.sample_bounds])
        self.digest = examples.sha256.tobytes().hex()[:12]
        self.example_count = int(examples.sample_bounds[-1]) // self.group_size
        self.tokens_per_sample = round(self._lengths.mean())
        self.longest = int(self._lengths.max())
        self.attention_span = int(self._lengths.sum()) // int(examples.sample_bounds[-1])

    def __len__(self) -> int:
        return len(self._lengths)

    def batch(self, positions: range) -> PackedBatch:
        numbers = self._examples_at(positions)
        contents = {p: [*map(self.examples.at, x)] for p, x in zip(positions, numbers, strict=True)}
        batch = PackedBatch.of(contents, self._unit, self.group_size)
        if self.reference is None:
            return batch
        return replace(batch, reference=self.reference[np.concatenate(numbers)])

    def blend(self, sources: Sequence["PackedSamples"], weights: Sequence[float]) -> None:
        """Draws by weight from these, whose examples it holds end to end."""
        self._order = BlendOrder([*map(len, sources)], weights, self._seed)
        self._sources = [(source.identity()["content"], source.describe()) for source in sources]

    def follow(self, earlier: Sequence[EarlierData]) -> None:
        if not self._order and any("weights" in data.identity for data in earlier):
            self.blend([self], [1])
        if self._order:
            self._order.follow(self.identity(), earlier, _sources_of)

    def each_once(self) -> "PackedSamples":
        """Unlike a blend's, its epoch has every sample."""
        plain = copy(self)
        plain._order, plain._sources = None, ()
        return plain

    def in_file_order(self, of_an_epoch: NDArray[Any]) -> NDArray[Any]:
        """From a value for each example."""
        return of_an_epoch[np.concatenate(self._examples_at(range(len(self)))).argsort()]

    def same_shape(self, batches: list[PackedBatch]) -> list[PackedBatch]:
        longest = max(len(batch.tokens) for batch in batches)
        return [batch.padded(longest) for batch in batches]

    def token_count(self, positions: range) -> int:
        return int(self._lengths[self._indices(positions)].sum())

    def identity(self) -> dict[str, Any]:
        content = f"{self.example_count} examples, {self._lengths.sum()} tokens #{self.digest}"
        own = {"content": content, "samples": len(self), "shuffle": self._seed is not None}
        if not (self._order and len(self._sources) > 1):
            return own
        contents = [content for content, _ in self._sources]
        return own | {"content": contents, "weights": self._order.stored_weights}

    def describe(self) -> str:
        packed = f" in {len(self):,} sequences" if len(self) < self.example_count else ""
        count = counted(self.example_count, self.noun)
        return f"{count}{packed}, {self._lengths.sum():,} tokens, from {self._name}"

    def describe_sources(self, taken: int | None) -> list[str]:
        if not (self._order and len(self._sources) > 1):
            return []
        lines = []
        each = zip(self._sources, self._order.shares, self._order.epochs(taken or 0), strict=True)
        for (_, text), share, epochs in each:
            use = "" if taken is None else f"; the run takes {in_epochs(epochs)}"
            lines.append(f"{share:.0%}: {text}{use}")
        return lines

    def _examples_at(self, positions: range) -> list[range]:
        bounds = self.examples.sample_bounds
        return [range(bounds[x], bounds[x + 1]) for x in self._indices(positions)]

    def _indices(self, positions: range) -> Numbers:
        if not self._order:
            return sample_order(positions, len(self), self._seed)
        owners, indices = self._order.at(positions)
        return np.cumsum([0, *self._order.sizes])[owners] + indices


def _sources_of(identity: dict[str, Any]) -> list[tuple[Any, ...]]:
    """What decides each source's samples."""
    return [(content, identity.get("shuffle")) for content in as_list(identity.get("content"))]


def pack(lengths: Numbers, length: int) -> Sequence[Sequence[int]]:
    """The numbers of each sequence's examples.

    From the longest down, each goes to the first of the fullest sequences that have room for it.
    """
    sequences: list[array[int]] = []
    by_room: dict[int, list[int]] = defaultdict(list)  # heaps of the sequences' numbers
    rooms: list[int] = []  # those that some sequence has, in order
    for example in np.argsort(-lengths, kind="stable"):
        size = int(lengths[example])
        if (place := bisect_left(rooms, size)) < len(rooms):
            room = rooms[place]
            number = heappop(by_room[room])
            if not by_room[room]:
                del rooms[place]
        else:
            room, number = length, len(sequences)
            sequences.append(array("q"))
        sequences[number].append(example)
        if not by_room[room - size]:
            insort(rooms, room - size)
        heappush(by_room[room - size], number)
    return sequences
