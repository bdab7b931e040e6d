"""What all finetuning sets share: each split's rows, their cache, and the checks for leaks."""

import hashlib
import logging
from abc import abstractmethod
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain, compress, islice
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from fleetx.common.console import log
from fleetx.common.errors import InputError, counted
from fleetx.config.data_section import DatasetConfig, Split
from fleetx.config.parallel import Degrees, is_sequence_parallel
from fleetx.config.schema import Config
from fleetx.config.transformer import sample_length
from fleetx.data.cache import FileCache, Values
from fleetx.data.finetuning.packing import Examples, NoExamplesError, PackedSamples
from fleetx.data.readers.finding import Found, find_files, rereadable
from fleetx.data.readers.formats import RECORD_SUFFIXES, Reading
from fleetx.data.samples import Dataset, sample_indices

Row = TypeVar("Row")
_UNSCORED = 0  # the fingerprint of a row that has no texts to score
_FEWEST_ROWS, _MOST_HELD_OUT = 10, 1000  # for `dataset.hold_out`


def token_unit(config: Config) -> int:
    """The number of ranks that divide a micro-batch's tokens."""
    degrees = Degrees.of(config)
    return degrees.sep * (degrees.mp if is_sequence_parallel(config) else 1)


class FinetuningDataset(Dataset, Generic[Row]):
    """Rows that become packed examples. A subclass says how to read and to encode them."""

    group_size = 1  # so many examples of a sample have one prompt
    is_benchmark = False  # its splits are as published, with any rows that they share

    def samples(self, split: Split) -> PackedSamples | None:
        if not (rows := SplitRows(self, split)).files:
            return None
        if rows.is_held_out and not rows.count:
            log.info(f"{rows.name} has under {_FEWEST_ROWS} rows, so none is held out to validate")
            return None
        rows.describe_sources()
        if split != "train":
            rows.compare_with_training()
        return self.encoded(rows)

    def encoded(self, rows: "SplitRows[Row]") -> PackedSamples | None:
        def encode() -> Values:
            examples, facts = self.encode(rows)
            if not len(examples.tokens):
                raise NoExamplesError(f"{rows.name}: no row of the {rows.split} split has a text")
            return examples._asdict() | facts

        try:
            values = rows.derived([type(self).__name__, self.cache_key], encode)
        except NoExamplesError as error:
            if not rows.is_held_out:
                raise
            log.warning(f"there is no validation, since the held-out rows give nothing: {error}")
            return None
        examples = Examples._make(map(values.pop, Examples._fields))
        self.take(rows.split, values)
        return self.packed(rows, examples, values)

    def packed(self, rows: "SplitRows[Row]", examples: Examples, facts: Values) -> PackedSamples:
        unit = token_unit(self.config)
        return PackedSamples(rows.name, examples, unit, rows.seed, self.group_size)

    def sources(self, split: Split) -> list[Found]:
        """A section that is left out gets its part of Train's."""
        data, dataset = self.config.data, self.config.data.section(split).dataset
        if not dataset.input_dir:
            raise InputError(
                f"{dataset.name} has no data; pass --data FILE, or -o "
                "Data.Train.dataset.input_dir=FILE"
            )
        if split == "eval" and self.hold_out:
            trained = self.sources("train")
            own = [replace(x, files=x.validation, notes={}) for x in trained if x.validation]
            return own or trained
        if not data.has_part(split):
            return []
        reading, part = Reading.of(dataset), data.files_of(split)
        return [find_files(path, RECORD_SUFFIXES, reading, part) for path in dataset.paths]

    @property
    def hold_out(self) -> float:
        """The key of that name, unless the configuration gives validation data otherwise."""
        train = self.config.data.train.dataset
        is_given = self.config.data.eval or train.split_weights or self.is_benchmark
        return 0 if is_given else train.hold_out

    @abstractmethod
    def read(self, file: Path, dataset: DatasetConfig, split: Split) -> Iterable[Row]: ...

    @abstractmethod
    def texts_of(self, row: Row, dataset: DatasetConfig) -> Iterable[str]:
        """What makes two rows the same."""

    @property
    @abstractmethod
    def cache_key(self) -> list[Any]:
        """JSON values that decide the examples, beside the files and the `dataset` keys."""

    @abstractmethod
    def encode(self, rows: "SplitRows[Row]") -> tuple[Examples, Values]:
        """The examples, and facts about them. Both are cached."""

    @abstractmethod
    def take(self, split: Split, facts: Values) -> None:
        """Gets those facts at every start."""

    @cached_property
    def cache(self) -> FileCache:
        return FileCache()


class SplitRows(Generic[Row]):
    """One split's rows, which are read anew for each pass over them, and never held."""

    def __init__(
        self, data: FinetuningDataset[Row], split: Split, with_held_out: bool = False
    ) -> None:
        self._data, self._config, self.split = data, data.config, split
        self._is_named = getattr(data.config.data, split) is not None
        self.dataset = data.config.data.section(split).dataset
        self.length = sample_length(data.config, self.dataset.max_seq_len)
        self.seed = data.config.global_.seed if self.dataset.shuffle and split == "train" else None
        self._sources = data.sources(split)
        has_own_files = split == "test" or any(source.validation for source in self._sources)
        self._share = 0 if has_own_files else data.hold_out  # of the rows, which validate
        self._with_held_out = with_held_out
        self._is_divided = bool(self._share or self.dataset.split_weights)
        self.is_held_out = bool(self._share) and split == "eval"
        if self.is_held_out:  # a few rows must not stop a run that the others allow
            self.dataset = self.dataset.replace(allow_truncation=True)
        self.files = [file for source in self._sources for file in source.files]
        more = f" and {len(self.files) - 3} more" if len(self.files) > 3 else ""
        self.name = ", ".join(map(str, self.files[:3])) + more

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
        choice = [self.split, self._is_named, self._share]
        key = [what, choice, self.length, self.dataset.model_dump_json(exclude={"shuffle"})]
        return self._data.cache.get(self.files, key, f"to tokenize {self.name}", make)

    def describe_sources(self) -> None:
        has_trains_input = self.dataset.paths == self._config.data.train.dataset.paths
        if self.split != "train" and self._is_divided and has_trains_input:
            return
        for source in self._sources:
            source.warn()
        counts = iter(self._survey["counts"])
        for source in self._sources if len(self.files) > 1 else ():
            rows = counted(sum(islice(counts, len(source.files))), "row")
            log.info(f"{source.name}: {source.describe()}, {rows}")

    def compare_with_training(self) -> None:
        try:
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
        if self._is_divided and train._is_divided and own == trained:
            return
        asked_for = [] if self._is_divided else [path.resolve() for path in self.dataset.paths]
        if both := set(own).intersection(trained).difference(asked_for):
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
        key = ["survey", self.split == "test", self.dataset.model_dump_json(exclude=irrelevant)]
        return self._data.cache.get(self.files, key, f"to read {self.name}", make)

    @cached_property
    def _chosen(self) -> NDArray[np.bool_]:
        """For each row of the files, whether this split takes it."""
        count = sum(self._survey["counts"])
        chosen = np.ones(count, bool)
        if self._share and self._with_held_out:
            return chosen
        if self._is_divided and count:
            part = self._part(count)
            # At random, since a file may be sorted by label, but alike for every seed.
            places = sample_indices(np.arange(count), count, 0)
            chosen = (part.start <= places) & (places < part.stop)
        if self._is_named and self.dataset.max_examples:
            chosen &= chosen.cumsum() <= self.dataset.max_examples
        return chosen

    def _part(self, count: int) -> slice:
        if not self._share:
            return self._config.data.part(self.split, count)
        held_out = min(max(round(self._share * count), 1), _MOST_HELD_OUT, count - 1)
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
