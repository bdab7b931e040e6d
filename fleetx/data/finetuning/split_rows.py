"""Which rows of a finetuning set each split takes, their cache, and the checks for leaks."""

import hashlib
import logging
from array import array
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from copy import copy
from functools import cached_property
from itertools import chain, compress, islice
from pathlib import Path
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from fleetx.common.console import log
from fleetx.common.errors import InputError, counted
from fleetx.config.data_section import Split
from fleetx.config.transformer import sample_length
from fleetx.data.cache import Values
from fleetx.data.readers.finding import Found, rereadable
from fleetx.data.readers.listings import cache_only
from fleetx.data.samples import sample_indices

if TYPE_CHECKING:
    from fleetx.data.finetuning.dataset import FinetuningDataset

Row = TypeVar("Row")
_UNSCORED = 0  # the fingerprint of a row that has no texts to score
_FEWEST_ROWS, _MOST_HELD_OUT = 10, 1000  # for `dataset.hold_out`


class _Source(NamedTuple):
    name: str
    weight: float


class _Group(NamedTuple):
    """Files whose rows are divided among the splits together."""

    files: list[Path]
    hold_out: float
    is_divided: bool


class SplitRows(Generic[Row]):
    """One split's rows, which are read anew for each pass over them, and never held."""

    def __init__(
        self, data: "FinetuningDataset[Row]", split: Split, with_held_out: bool = False
    ) -> None:
        self._data, self._config, self.split = data, data.config, split
        self._is_named = getattr(data.config.data, split) is not None
        self.dataset = data.config.data.section(split).dataset
        self.length = sample_length(data.config, self.dataset.max_seq_len)
        self.seed = data.config.global_.seed if self.dataset.shuffle and split == "train" else None
        self._sources = data.sources(split)
        self._with_held_out = with_held_out
        # A blend divides each source by itself, so that its rows do not depend on the others.
        groups = [[x] for x in self._sources] if self.dataset.is_blend else [self._sources]
        self._groups = [self._group(sources) for sources in groups]
        self._is_divided = any(group.is_divided for group in self._groups)
        self.is_held_out = split == "eval" and all(group.hold_out for group in self._groups)
        if self.is_held_out:  # a few rows must not stop a run that the others allow
            self.dataset = self.dataset.replace(allow_truncation=True)
        self.files = [file for source in self._sources for file in source.files]

    @property
    def name(self) -> str:
        more = f" and {len(self.files) - 3} more" if len(self.files) > 3 else ""
        originals = ChainMap(*(source.originals for source in self._sources))
        return ", ".join(str(originals.get(file, file)) for file in self.files[:3]) + more

    def is_too_small(self) -> bool:
        """Whether it has too few rows to hold any out, which the log is then told."""
        if is_empty := self.is_held_out and not self.count:
            log.info(f"{self.name} has under {_FEWEST_ROWS} rows, so none is held out to validate")
        return is_empty

    def by_source(self) -> Iterator[tuple[_Source, "SplitRows[Row]"]]:
        """The same rows, for each source that has a name."""
        if len(names := self.dataset.source_names) != len(self._sources):  # a benchmark's files
            return
        counts, start = iter(self._survey["counts"]), 0
        for number, given in enumerate(self.dataset.input_dir or []):
            own = copy(self)
            own.files = self._sources[number].files
            stop = start + sum(islice(counts, len(own.files)))
            own._chosen, start = self._chosen[start:stop], stop
            if self.dataset.is_blend:
                own.is_held_out = self.split == "eval" and bool(self._groups[number].hold_out)
            if own.is_held_out or not self.dataset.is_blend:
                own.dataset = self.dataset.replace(allow_truncation=True)
            yield _Source(names[number], given.weight), own

    def __iter__(self) -> Iterator[Row]:
        return compress(chain.from_iterable(map(self._read, self.files)), self._chosen)

    @property
    def count(self) -> int:
        return int(self._chosen.sum())

    def derived(self, what: object, make: Callable[[], Values]) -> Values:
        """What `make` derives from the rows. `what` is JSON, and has all else that decides it."""
        if not self.count:
            cause = "; add rows, or change dataset.split" if self.dataset.split_weights else ""
            raise InputError(f"{self.name} has no rows for the {self.split} split{cause}")
        choice = [self.split, self.is_held_out, hashlib.sha256(self._chosen.data).hexdigest()]
        keys = self.dataset.model_dump_json(exclude={"shuffle", "input_dir"})
        key = [what, choice, self.length, keys]
        return self._data.cache.get(self.files, key, f"to tokenize {self.name}", make)

    def describe_sources(self) -> None:
        has_trains_input = self.dataset.paths == self._config.data.train.dataset.paths
        if self.split != "train" and self._is_divided and has_trains_input:
            return
        for source in self._sources:
            source.warn()
        counts = iter(self._survey["counts"])
        for source in (x for x in self._sources if x.files and len(self.files) > 1):
            rows = counted(sum(islice(counts, len(source.files))), "row")
            log.info(f"{source.name}: {source.describe()}, {rows}")

    def compare_with_training(self) -> None:
        try:
            with cache_only():
                train = SplitRows(self._data, "train")
        except InputError:  # `eval` does not need the training data
            return
        if not self._data.is_benchmark:
            self._refuse_training_files(train)
        own, shared = self._fingerprints, 0
        # Nor should it wait for a pipe that nobody feeds.
        if all(file.is_file() or self._data.cache.has_read(file) for file in train.files):
            with suppress(InputError):
                shared = int(np.isin(own, train._fingerprints).sum())
        if shared:
            is_usual = self._data.is_benchmark and 2 * shared < len(own)
            log.log(
                logging.INFO if is_usual else logging.WARNING,
                f"{self.name}: {shared:,} of {len(own):,} {self.split} rows are also training "
                "rows, and their score says nothing of new data",
            )

    def _refuse_training_files(self, train: "SplitRows[Row]") -> None:
        """Unless both are parts of one division, or the user asks for that very file."""
        own, trained = ([file.resolve() for file in data.files] for data in (self, train))
        shared = (x for x in self._groups if x.is_divided and x in train._groups)
        divided = [file for group in shared for file in group.files]
        asked_for = [] if self._is_divided else [path.resolve() for path in self.dataset.paths]
        if both := set(own).intersection(trained).difference(asked_for, divided):
            name = self.files[own.index(min(both))]
            raise InputError(
                f"Data.{self.split.title()} would score the training file {name}; name other "
                "files, or set rows aside with Data.Train.dataset.split"
            )

    def _read(self, file: Path) -> Iterable[Row]:
        return self._data.read(rereadable(file), self.dataset, self.split)

    @cached_property
    def _survey(self) -> Values:
        """The number of rows in each file, and a fingerprint of each row."""

        def make() -> Values:
            fingerprints, counts = array("Q"), []
            for file in self.files:
                before = len(fingerprints)
                texts = (self._data.texts_of(row, self.dataset) for row in self._read(file))
                fingerprints.extend(map(_fingerprint, texts))
                counts.append(len(fingerprints) - before)
            return {"fingerprints": np.array(fingerprints, np.uint64), "counts": counts}

        irrelevant = {"shuffle", "pack", "max_seq_len", "max_examples", "allow_truncation"}
        irrelevant.add("input_dir")  # the cache knows the files
        key = ["survey", self.split == "test", self.dataset.model_dump_json(exclude=irrelevant)]
        return self._data.cache.get(self.files, key, f"to read {self.name}", make)

    @cached_property
    def _chosen(self) -> NDArray[np.bool_]:
        """For each row of the files, whether this split takes it."""
        counts = iter(self._survey["counts"])
        each = (self._choose(sum(islice(counts, len(x.files))), x) for x in self._groups)
        return np.concatenate([*each])

    def _group(self, sources: list[Found]) -> _Group:
        has_own_files = self.split == "test" or any(source.validation for source in sources)
        share = 0 if has_own_files else self._data.hold_out
        files = [file.resolve() for source in sources for file in source.files]
        return _Group(files, share, bool(share or self.dataset.split_weights))

    def _choose(self, count: int, group: _Group) -> NDArray[np.bool_]:
        chosen = np.ones(count, bool)
        if group.hold_out and self._with_held_out:
            return chosen
        if group.is_divided and count:
            part = self._part(count, group.hold_out)
            # At random, since a file may be sorted by label, but alike for every seed.
            places = sample_indices(np.arange(count), count, 0)
            chosen = (part.start <= places) & (places < part.stop)
        if self._is_named and self.dataset.max_examples:
            chosen &= chosen.cumsum() <= self.dataset.max_examples
        return chosen

    def _part(self, count: int, hold_out: float) -> slice:
        if not hold_out:
            return self._config.data.part(self.split, count)
        held_out = min(max(round(hold_out * count), 1), _MOST_HELD_OUT, count - 1)
        border = count if count < _FEWEST_ROWS else count - held_out
        return slice(0, border) if self.split == "train" else slice(border, count)

    @property
    def _fingerprints(self) -> NDArray[np.uint64]:
        """Of the rows that are trained on or scored."""
        own = self._survey["fingerprints"][self._chosen]
        return own[own != _UNSCORED]


def _fingerprint(texts: Iterable[str]) -> int:
    if not (content := "\0".join(filter(None, map(str.strip, texts)))):
        return _UNSCORED
    digest = hashlib.blake2b(content.encode(errors="surrogatepass"), digest_size=8)
    return int.from_bytes(digest.digest(), "little")
